// A warp's sums for one of HEIGHT results, in ROWS rows of the batch. Elements have the type T.
template <class T, class Real, int ROWS, int HEIGHT> struct Sums {
  static const Int SIZE = sizeof(One<T>);
  Int batch, results, result_pitch, operands, operand_pitch, first;
  int lane, entry;
  Real sum[ROWS] = {};

  template <int N> __device__ __forceinline__ Sums(const Fields<N>& fields)
      : batch(fields.at[0]), results(fields.at[1]), result_pitch(fields.at[2]),
        operands(fields.at[3]), operand_pitch(fields.at[4]), lane(threadIdx.x % 32) {
    Int warp = (Int)blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    entry = warp % HEIGHT, first = warp / HEIGHT * ROWS;
  }

  INLINE Real read(Int address, Int index, bool wanted) {
    return Format<T>::widen(load<One<T>>(address + index * SIZE, wanted));
  }

  // A matrix takes WIDTH operands from LEFT to TALL results from TOP, and has these strides.
  template <int TOP, int TALL, int LEFT, int WIDTH, Int ALONG, Int DOWN>
  __device__ __forceinline__ void add(Int matrix) {
    if (entry < TOP || entry >= TOP + TALL || first >= batch) return;
#pragma unroll 8
    for (int column = lane; column < WIDTH; column += 32) {
      Real weight = read(matrix, (entry - TOP) * DOWN + column * ALONG, true);
#pragma unroll
      for (int i = 0; i < ROWS; i++) {
        Int index = (first + i) * operand_pitch + LEFT + column;
        sum[i] = fma(weight, read(operands, index, first + i < batch), sum[i]);
      }
    }
  }

  __device__ __forceinline__ void finish(bool adds) {
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      Int index = (first + i) * result_pitch + entry;
      bool mine = lane == 0 && first + i < batch;
      Real total = warp_add(sum[i]) + read(results, index, mine && adds);
      store(results + index * SIZE, mine, Format<T>::narrow(total));
    }
  }
};
