"""Machine code for this processor, through LLVM."""
