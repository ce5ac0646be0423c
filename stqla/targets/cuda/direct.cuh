
INLINE Int warp_number() { return (Int)blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32; }

template <class T> INLINE auto entry_of(Int address, Int index, bool wanted) {
  return Format<T>::widen(load<One<T>>(address + index * sizeof(One<T>), wanted));
}

// A warp adds up one column, always in the same order.
template <class Real, class Total> INLINE void add_rows(const Fields<6>& fields) {
  auto [parts, rows, pitch, totals, width, adds] = fields.at;
  Int column = warp_number(), lane = threadIdx.x % 32;
  Real sum = 0;
#pragma unroll 8
  for (Int row = lane; row < rows; row += 32)
    sum += entry_of<Real>(parts, row * pitch + column, column < width);
  bool mine = lane == 0 && column < width;
  sum = warp_add(sum) + entry_of<Total>(totals, column, mine && adds);
  store(totals + column * sizeof(One<Total>), mine, Format<Total>::narrow(sum));
}

// A warp's sums for one of HEIGHT results, in ROWS rows of the batch. Elements have the type T.
template <class T, class Real, int ROWS, int HEIGHT> struct Sums {
  Int batch, results, result_pitch, operands, operand_pitch, first;
  int lane, entry;
  Real sum[ROWS] = {};

  template <int N> __device__ __forceinline__ Sums(const Fields<N>& fields)
      : batch(fields.at[0]), results(fields.at[1]), result_pitch(fields.at[2]),
        operands(fields.at[3]), operand_pitch(fields.at[4]), lane(threadIdx.x % 32) {
    entry = warp_number() % HEIGHT, first = warp_number() / HEIGHT * ROWS;
  }

  // Adds the product of one matrix. It has TALL rows, which give the results from TOP on, and WIDTH
  // columns, which take the operands from LEFT on. ALONG and DOWN are its strides.
  template <int TOP, int TALL, int LEFT, int WIDTH, Int ALONG, Int DOWN>
  __device__ __forceinline__ void add(Int matrix) {
    if (entry < TOP || entry >= TOP + TALL || first >= batch) return;
#pragma unroll 8
    for (int column = lane; column < WIDTH; column += 32) {
      Real weight = entry_of<T>(matrix, (entry - TOP) * DOWN + column * ALONG, true);
#pragma unroll
      for (int i = 0; i < ROWS; i++) {
        Int index = (first + i) * operand_pitch + LEFT + column;
        sum[i] = fma(weight, entry_of<T>(operands, index, first + i < batch), sum[i]);
      }
    }
  }

  __device__ __forceinline__ void finish(bool adds) {
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      Int index = (first + i) * result_pitch + entry;
      bool mine = lane == 0 && first + i < batch;
      Real total = warp_add(sum[i]) + entry_of<T>(results, index, mine && adds);
      store(results + index * sizeof(One<T>), mine, Format<T>::narrow(total));
    }
  }
};
