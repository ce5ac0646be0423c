// What each PTX instruction does. `add.rn.f32` is the function `ptx_add_rn_f32`, so an instruction
// with any modifier that is not spelled out here is unknown. Approximate division and square roots
// round twice, as a device's do. Other approximate instructions are exact here.
#include <fenv.h>
#include <setjmp.h>
#include <string.h>

typedef bool pred;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef unsigned char u8, b8;
typedef unsigned short u16, b16;
typedef unsigned u32, b32;
typedef unsigned long long u64, b64;
typedef float f32;
typedef double f64;

struct Thread {
  u64* r;     // registers, among them the constants
  char* own;  // local variables and parameters
  u64 next;
  bool waits, carry;
};
struct Instruction;
typedef void Operation(Thread&, const Instruction&);
struct Instruction {
  Operation* run;
  u64 guard, unless;  // It is skipped if the register `guard` holds `unless`.
  u64 at[7];          // the registers of its operands
};
struct Range { u64 start, size; };
enum Space { GENERIC, GLOBAL, PREFETCH, PRIVATE, SHARED };

[[noreturn]] static void fail(const char* why);
// `stored` is null unless the access writes those bytes.
static char* locate(Thread& t, Space space, u64 address, u64 size, const void* stored = nullptr);

#define INLINE static inline __attribute__((always_inline))
template <class T> INLINE T as(u64 bits) { return (T)bits; }
template <> inline f32 as(u64 bits) { return __builtin_bit_cast(f32, (u32)bits); }
template <> inline f64 as(u64 bits) { return __builtin_bit_cast(f64, bits); }
template <class T> INLINE u64 bits(T x) { return x; }
INLINE u64 bits(f32 x) { return __builtin_bit_cast(u32, x); }
INLINE u64 bits(f64 x) { return __builtin_bit_cast(u64, x); }

#define R(n) t.r[i.at[n]]
#define DO(name) extern "C" void ptx_##name(Thread& t, const Instruction& i)
// An instruction whose operands a, b and c are of the type T, and whose result is a `Result`.
#define TO(Result, name, T, ...)                              \
  DO(name##_##T) {                                            \
    T a = as<T>(R(1)), b = as<T>(R(2)), c = as<T>(R(3));      \
    R(0) = bits((Result)(__VA_ARGS__));                       \
  }
#define OP(name, T, ...) TO(T, name, T, __VA_ARGS__)
#define IF(name, T, ...) TO(pred, setp_##name, T, __VA_ARGS__)

// Control. ptx.py makes `call` and `resume` of a call and of the return from it.

DO(bra) { t.next = R(0); }
DO(bra_uni) { t.next = R(0); }
DO(call) { R(1) = t.next, t.next = R(0); }
DO(resume) { t.next = R(0); }
DO(ret) { t.waits = true; }
DO(bar_warp_sync) {
  if (u32(R(0)) != ~0u) fail("a barrier for part of a warp");
  t.waits = true;
}
DO(shfl_sync_bfly_b32) {
  if (R(4) != 31 || u32(R(5)) != ~0u) fail("a shuffle in part of a warp");
  t.waits = true;
}

// Memory. An address is two operands, which add up.

#define LOAD(name, space, T, n)                                     \
  DO(name##_##T) {                                                  \
    T* at = (T*)locate(t, space, R(n) + R(n + 1), n * sizeof(T));   \
    for (int j = 0; j < n; j++) R(j) = bits(at[j]);                 \
  }
#define STORE(name, space, T, n)                                                     \
  DO(name##_##T) {                                                                   \
    T stored[n];                                                                     \
    for (int j = 0; j < n; j++) stored[j] = as<T>(R(2 + j));                         \
    memcpy(locate(t, space, R(0) + R(1), sizeof stored, stored), stored, sizeof stored); \
  }
// ptx.py names the type by its bits, unless a load extends its sign.
#define SIZES(M, name, space, n) \
  M(name, space, b8, n) M(name, space, b16, n) M(name, space, b32, n) M(name, space, b64, n)
#define VECTORS(M, name, space) \
  SIZES(M, name, space, 1) SIZES(M, name##_v2, space, 2) SIZES(M, name##_v4, space, 4)
#define LOADS(name, space) VECTORS(LOAD, name, space) \
  LOAD(name, space, s8, 1) LOAD(name, space, s16, 1) LOAD(name, space, s32, 1)
LOADS(ld, GENERIC) LOADS(ld_global, GLOBAL) LOADS(ld_local, PRIVATE)
VECTORS(STORE, st, GENERIC) VECTORS(STORE, st_global, GLOBAL) VECTORS(STORE, st_local, PRIVATE)
LOADS(ld_shared, SHARED) VECTORS(STORE, st_shared, SHARED)
DO(prefetch_global_L2) { locate(t, PREFETCH, R(0) + R(1), 1); }
OP(cvta_global, u64, a) OP(cvta_to_global, u64, a) OP(cvta_local, u64, a) OP(cvta_to_local, u64, a)

// Moves. ptx.py makes `pack` and `unpack` of those that have a pair on one side.

#define MOVES(T) OP(mov, T, a) OP(selp, T, R(3) ? a : b)
DO(pack_b32) { R(0) = u16(R(1)) | u32(R(2) << 16); }
DO(pack_b64) { R(0) = u32(R(1)) | R(2) << 32; }
DO(unpack_b32) { u32 a = R(2); R(0) = u16(a), R(1) = a >> 16; }
DO(unpack_b64) { u64 a = R(2); R(0) = u32(a), R(1) = a >> 32; }

// Bits and integers

#define WIDTH(T) (8 * sizeof(T))
#define LOGIC(T) OP(and, T, a & b) OP(or, T, a | b) OP(xor, T, a ^ b)
#define EQUALITY(T) MOVES(T) IF(eq, T, a == b) IF(ne, T, a < b || a > b)
#define ORDER(T) EQUALITY(T) IF(lt, T, a < b) IF(le, T, a <= b) IF(gt, T, a > b) IF(ge, T, a >= b)
#define SHIFT(T) OP(shr, T, (__int128)a >> (u32(R(2)) < 64 ? u32(R(2)) : 64))
#define BITS(T) LOGIC(T) EQUALITY(T) SHIFT(T) OP(not, T, ~a) \
  OP(shl, T, u32(R(2)) < WIDTH(T) ? a << R(2) : 0)
// A device gives some value for a division by zero, and carries on.
#define INTEGER(T, Wide) ORDER(T) SHIFT(T)                                             \
  OP(add, T, a + b) OP(sub, T, a - b) OP(neg, T, -a) OP(abs, T, a < 0 ? -a : a)        \
  OP(mul_lo, T, a * b) OP(mul_hi, T, (Wide)a * b >> WIDTH(T)) OP(mad_lo, T, a * b + c) \
  OP(div, T, b ? a / b : -1) OP(rem, T, b ? a % b : -1)                                \
  OP(min, T, a < b ? a : b) OP(max, T, a > b ? a : b)
#define WIDENING(T, Wide) INTEGER(T, Wide) \
  TO(Wide, mul_wide, T, (Wide)a * b) TO(Wide, mad_wide, T, (Wide)a * b + (Wide)R(3))
LOGIC(pred) OP(mov, pred, a) OP(not, pred, !a) BITS(b16) BITS(b32) BITS(b64)
WIDENING(s16, s32) WIDENING(u16, u32) WIDENING(s32, s64) WIDENING(u32, u64)
INTEGER(s64, __int128) INTEGER(u64, unsigned __int128)

INLINE u64 ones(u8 count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }
#define FIELDS(B, U)                                                               \
  TO(u32, clz, B, a ? __builtin_clzll(a) - (64 - WIDTH(B)) : WIDTH(B))             \
  OP(bfe, U, u8(b) < WIDTH(U) ? a >> u8(b) & ones(c) : 0)                          \
  OP(bfi, B, u8(c) < WIDTH(B) ? b ^ ((b ^ a << u8(c)) & ones(R(4)) << u8(c)) : b)
FIELDS(b32, u32) FIELDS(b64, u64)
OP(dp2a_lo_u32, u32, c + u16(a) * u8(b) + (a >> 16) * u8(b >> 8))
// Each digit of c picks a byte of b and a, or with its top bit set, that byte's sign.
INLINE u8 pick(u64 bytes, u32 digit) { return s8(bytes >> digit % 8 * 8) >> (digit & 8 ? 7 : 0); }
#define PICK(n) u32(pick(u64(b) << 32 | a, c >> 4 * n & 15)) << 8 * n
OP(prmt, b32, PICK(0) | PICK(1) | PICK(2) | PICK(3))
OP(shf_l_wrap, b32, (u64(b) << 32 | a) << c % 32 >> 32)
OP(shf_r_wrap, b32, (u64(b) << 32 | a) >> c % 32)

INLINE u32 carrying(Thread& t, u64 sum) { return t.carry = sum >> 32, sum; }
#define CARRIES(name, with_carry, suffix, sign, ...)                    \
  OP(name##suffix##_cc, u32, carrying(t, __VA_ARGS__))                  \
  OP(with_carry##suffix##_cc, u32, carrying(t, __VA_ARGS__ sign t.carry)) \
  OP(with_carry##suffix, u32, __VA_ARGS__ sign t.carry)
CARRIES(add, addc, , +, u64(a) + b) CARRIES(sub, subc, , -, u64(a) - b)
CARRIES(mad, madc, _lo, +, u64(a * b) + c) CARRIES(mad, madc, _hi, +, (u64(a) * b >> 32) + c)

// Floating point

// The operands are read, and the result is written, while the rounding mode is set.
#define ROUNDED(name, T, mode, ...)                                 \
  DO(name##_##T) {                                                  \
    fesetround(mode);                                               \
    volatile T a = as<T>(R(1)), b = as<T>(R(2)), c = as<T>(R(3));   \
    volatile T result = __VA_ARGS__;                                \
    fesetround(FE_TONEAREST);                                       \
    R(0) = bits((T)result);                                         \
  }
#define ROUNDINGS(name, T, ...) OP(name##_rn, T, __VA_ARGS__)       \
  ROUNDED(name##_rz, T, FE_TOWARDZERO, __VA_ARGS__)                 \
  ROUNDED(name##_rm, T, FE_DOWNWARD, __VA_ARGS__) ROUNDED(name##_rp, T, FE_UPWARD, __VA_ARGS__)
// `add`, `sub` and `mul` with no rounding mode are left out on purpose: a device may fuse them.
#define REAL(T, f) ORDER(T)                                                                   \
  ROUNDINGS(add, T, a + b) ROUNDINGS(mul, T, a * b) ROUNDINGS(fma, T, __builtin_fma##f(a, b, c)) \
  OP(sub_rn, T, a - b) OP(div_rn, T, a / b) OP(rcp_rn, T, 1 / a)                              \
  OP(sqrt_rn, T, __builtin_sqrt##f(a)) OP(rsqrt_approx, T, 1 / __builtin_sqrt(a))             \
  OP(neg, T, -a) OP(abs, T, __builtin_fabs##f(a)) OP(copysign, T, __builtin_copysign##f(b, a)) \
  OP(min, T, __builtin_fmin##f(a, b)) OP(max, T, __builtin_fmax##f(a, b))                     \
  IF(equ, T, !(a < b || a > b)) IF(neu, T, a != b) IF(ltu, T, !(a >= b)) IF(leu, T, !(a > b)) \
  IF(gtu, T, !(a <= b)) IF(geu, T, !(a < b))                                                  \
  IF(num, T, a == a && b == b) IF(nan, T, a != a || b != b)                                   \
  OP(cvt_sat_##T, T, a > 0 ? a < 1 ? a : 1 : 0)
REAL(f32, f) REAL(f64, )

INLINE f32 flush(f32 x) { return __builtin_fabsf(x) < __FLT_MIN__ ? x * 0 : x; }
#define APPROXIMATE(name, ...) OP(name##_approx, f32, __VA_ARGS__) \
  OP(name##_approx_ftz, f32, (a = flush(a), flush(__VA_ARGS__)))
APPROXIMATE(ex2, __builtin_exp2f(a)) APPROXIMATE(lg2, __builtin_log2f(a))
// The product of a with the reciprocal of b, which is rounded to 24 bits but cannot overflow.
static f32 quotient(f32 a, f64 b) {
  int exponent;
  f32 reciprocal = 1 / __builtin_frexp(b, &exponent);
  return __builtin_ldexp((f64)a * reciprocal, -exponent);
}
APPROXIMATE(rcp, 1 / a)
APPROXIMATE(sqrt, a > 0 && a <= __FLT_MAX__ ? quotient(a, __builtin_sqrt(a)) : __builtin_sqrtf(a))
OP(rsqrt_approx_ftz, f32, 1 / __builtin_sqrt(flush(a)))
OP(div_full, f32, quotient(a, b)) OP(div_approx, f32, quotient(a, b))
// This one reads and writes only the upper halves.
OP(rcp_approx_ftz, f64, as<f64>(bits(1 / as<f64>(bits(a) >> 32 << 32)) >> 32 << 32))

// Conversions

template <class T> INLINE T saturated(f64 x) {
  T most = T(-1) > 0 ? T(-1) : T(ones(WIDTH(T) - 1)), least = ~most;
  return x != x ? 0 : x >= (f64)most ? most : x <= (f64)least ? least : (T)x;
}
#define WHOLE(name, function, F) OP(cvt_##name##_##F, F, function(a))  \
  TO(s32, cvt_##name##_s32, F, saturated<s32>(function(a)))            \
  TO(u32, cvt_##name##_u32, F, saturated<u32>(function(a)))            \
  TO(s64, cvt_##name##_s64, F, saturated<s64>(function(a)))            \
  TO(u64, cvt_##name##_u64, F, saturated<u64>(function(a)))
#define WHOLES(F) WHOLE(rni, __builtin_rint, F) WHOLE(rzi, __builtin_trunc, F) \
  WHOLE(rmi, __builtin_floor, F) WHOLE(rpi, __builtin_ceil, F)
#define FROM(T) TO(f32, cvt_rn_f32, T, a) TO(f64, cvt_rn_f64, T, a)          \
  TO(s16, cvt_s16, T, a) TO(s32, cvt_s32, T, a) TO(s64, cvt_s64, T, a)       \
  TO(u16, cvt_u16, T, a) TO(u32, cvt_u32, T, a) TO(u64, cvt_u64, T, a)
WHOLES(f32) WHOLES(f64) FROM(s8) FROM(u8) FROM(s16) FROM(u16) FROM(s32) FROM(u32) FROM(s64) FROM(u64)
TO(f64, cvt_f64, f32, a) TO(f32, cvt_rn_f32, f64, a)

static u32 half(f32 x) { return __builtin_bit_cast(u16, (_Float16)x); }
// This rounds by arithmetic, so that it shares nothing with the prelude's way.
static u32 brain(f32 x) {
  if (x != x) return 0x7fff;
  int exponent;
  __builtin_frexp(x, &exponent);
  f64 unit = __builtin_ldexp(1, (exponent < -125 ? -125 : exponent) - 8);
  return bits(f32(__builtin_rint(x / unit) * unit)) >> 16;
}
DO(cvt_f32_f16) { R(0) = bits((f32)__builtin_bit_cast(_Float16, u16(R(1)))); }
TO(u16, cvt_rn_f16, f32, half(a))
// The first operand goes to the upper half.
TO(u32, cvt_rn_f16x2, f32, half(a) << 16 | half(b))
TO(u32, cvt_rn_bf16x2, f32, brain(a) << 16 | brain(b))
