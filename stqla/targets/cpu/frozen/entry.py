"""A Python built-in that runs compiled code on arrays, in a fraction of the time that ctypes takes.

    enter(job, *arrays)

The job is an array of int64: the address of a function, then for each of the arrays the field that
takes its address, and then the fields. The function runs on those without the GIL, and `enter`
returns its last argument. Only the stable ABI is used, and nothing is checked here.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from stqla.cache import cached
from stqla.targets.cpu.jit import MachineCode, compile_module, host_key

PYTHON = "PyObject_GetBuffer PyBuffer_Release PyEval_SaveThread PyEval_RestoreThread Py_IncRef"
METH_FASTCALL = 0x80
TEXT = """
declare i32 @PyObject_GetBuffer(ptr, ptr, i32)
declare void @PyBuffer_Release(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare void @Py_IncRef(ptr)

define ptr @enter(ptr %self, ptr %args, i64 %count) {
entry:
  %view = alloca [10 x i64]  ; a Py_buffer, which starts with the address
  br label %ask
ask:
  %i = phi i64 [0, %entry], [%following, %next]
  %earlier = phi ptr [null, %entry], [%job, %next]
  %argument = getelementptr ptr, ptr %args, i64 %i
  %object = load ptr, ptr %argument
  %status = call i32 @PyObject_GetBuffer(ptr %object, ptr %view, i32 24)  ; PyBUF_STRIDES
  %refused = icmp ne i32 %status, 0
  br i1 %refused, label %fail, label %take
take:
  %address = load ptr, ptr %view
  call void @PyBuffer_Release(ptr %view)  ; The caller holds the array until this returns.
  %is_job = icmp eq i64 %i, 0
  %job = select i1 %is_job, ptr %address, ptr %earlier
  %fields = getelementptr i64, ptr %job, i64 %count
  br i1 %is_job, label %next, label %note
note:
  %listed = getelementptr i64, ptr %job, i64 %i
  %slot = load i64, ptr %listed
  %field = getelementptr i64, ptr %fields, i64 %slot
  store ptr %address, ptr %field
  br label %next
next:
  %following = add i64 %i, 1
  %more = icmp slt i64 %following, %count
  br i1 %more, label %ask, label %run
run:
  %function = load ptr, ptr %job
  %thread = call ptr @PyEval_SaveThread()
  call void %function(ptr %fields)
  call void @PyEval_RestoreThread(ptr %thread)
  call void @Py_IncRef(ptr %object)
  ret ptr %object
fail:
  ret ptr null
}
"""


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@cache
def entry() -> Callable[..., Any]:
    api = ctypes.pythonapi
    symbols = {name: ctypes.cast(api[name], ctypes.c_void_p).value or 0 for name in PYTHON.split()}
    image = cached(f"enter {host_key()}", lambda: compile_module(TEXT, level=2))
    code = MachineCode([image], ["enter"], symbols)
    method = _PyMethodDef(b"enter", code.addresses["enter"], METH_FASTCALL)
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, *[ctypes.py_object] * 2)
    # The built-in holds its `self`, and so keeps the code and the definition alive.
    return signature(("PyCFunction_NewEx", api))(ctypes.addressof(method), (code, method), __name__)
