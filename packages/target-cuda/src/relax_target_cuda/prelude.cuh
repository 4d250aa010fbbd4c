// What every generated kernel starts with. NVRTC has no standard headers, so this needs none.

typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned int uint32;
typedef unsigned long long uint64;
// These exist only in memory. In registers they are floats, which only a cast rounds.
struct float16 { uint16 bits; };
struct bfloat16 { uint16 bits; };

#ifdef RELAX_WIDE
typedef int64 index_t;
#else
typedef int32 index_t;
#endif

// The instructions that have no spelling in C. The emulator in the tests has its own versions of this part.
#ifdef __CUDACC_RTC__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define DEVICE __device__ __forceinline__
#define ASSUME_GLOBAL(address) __builtin_assume(__isGlobal(address))

extern __shared__ __align__(1024) uint8 shared_memory[];

DEVICE float half_to_float(uint16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

DEVICE uint16 float_to_half(float x) {
  uint16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

DEVICE int32 dot4(uint32 a, uint32 b, int32 sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

DEVICE uint32 shared_address(const void* place) { return (uint32)__cvta_generic_to_shared(place); }

#if __CUDA_ARCH__ >= 800
template <int Bytes> DEVICE void start_copy(void* to, const void* from, bool wanted) {
  const int read = wanted ? Bytes : 0;  // what is not read is filled with zeros
  if constexpr (Bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(read) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(shared_address(to)), "l"(from), "n"(Bytes), "r"(read) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending> DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

template <bool Transposed> DEVICE void load_matrices(uint32* to, const void* row) {
  if (Transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
}

DEVICE uint32 to_tf32(float x) {
  uint32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

#define MMA(name, shape, type)                                                           \
  DEVICE void name(float* c, const uint32* a, const uint32* b) {                         \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "         \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));    \
  }
MMA(mma_float16, "m16n8k16", "f16")
MMA(mma_bfloat16, "m16n8k16", "bf16")
MMA(mma_float32, "m16n8k8", "tf32")

#define MMA_OF_BYTES(name, types)                                                        \
  DEVICE void name(int32* c, const uint32* a, const uint32* b) {                         \
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." types ".s32 "                  \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));    \
  }
MMA_OF_BYTES(mma_int8_int8, "s8.s8")
MMA_OF_BYTES(mma_int8_uint8, "s8.u8")
MMA_OF_BYTES(mma_uint8_int8, "u8.s8")
MMA_OF_BYTES(mma_uint8_uint8, "u8.u8")
#else  // sm_75 has no copy in the background, so it is done at once
template <int Bytes> DEVICE void start_copy(void* to, const void* from, bool wanted) {
  to = __builtin_assume_aligned(to, Bytes);
  if (wanted) memcpy(to, __builtin_assume_aligned(from, Bytes), Bytes);
  else memset(to, 0, Bytes);
}
DEVICE void commit_copies() {}
template <int Pending> DEVICE void wait_for_copies() {}
#endif
#endif

// A copy of this type is one load and one store, because the compiler knows its alignment.
template <class T, int Count> struct alignas(sizeof(T) * Count < 16 ? sizeof(T) * Count : 16) Vector {
  T elements[Count];
};

template <int Count, class T> DEVICE void copy(T* to, const T* from) {
  *(Vector<T, Count>*)to = *(const Vector<T, Count>*)from;
}

template <int Count> DEVICE void copy(uint32* to, const int8* from) { copy<Count / 4>(to, (const uint32*)from); }

// For each byte of `indices`, that entry of a table of 16 bytes. `__byte_perm` chooses four among 8 bytes, by
// four nibbles. So the low three bits choose within each half of the table, and the fourth between the halves.
DEVICE uint32 look_up(uint32 indices, uint32 first, uint32 second, uint32 third, uint32 fourth) {
  const uint32 nibbles = __byte_perm(indices | indices >> 4, 0, 0x4420), within = nibbles & 0x7777;
  const uint32 early = __byte_perm(first, second, within), late = __byte_perm(third, fourth, within);
  return __byte_perm(early, late, 0x3210 | (nibbles & 0x8888) >> 1);
}

template <class To, class From> DEVICE To bit_cast(From x) {
  To result;
  memcpy(&result, &x, sizeof(To));
  return result;
}

template <class T> DEVICE T exchange(T x, int distance) { return (T)__shfl_xor_sync(~0u, +x, distance); }

// The launches of a graph find what differs from call to call in a table. With a table, each size argument is
// the number of a cell. So is an address argument that is negative, once its bits are inverted.

DEVICE int64 size_of(const int64* table, int64 given) { return table ? table[given] : given; }

template <class T> DEVICE T* address_of(const int64* table, T* given) {
  return (int64)given < 0 ? (T*)table[~(int64)given] : given;
}

// 16-bit floats

DEVICE float to_float(float16 x) { return half_to_float(x.bits); }
DEVICE float to_float(bfloat16 x) { return bit_cast<float>((uint32)x.bits << 16); }
DEVICE float16 to_float16(float x) { return {float_to_half(x)}; }

DEVICE bfloat16 to_bfloat16(float x) {
  uint32 bits = bit_cast<uint32>(x);  // adding just under a half, and 1 more if odd, rounds ties to even
  return {(uint16)(x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
}

// A float that rounds to 16 bits as the double itself would. Rounding to the nearest float first could create a
// tie. So this cuts towards zero, and sets the last bit if anything was lost.
DEVICE float round_to_odd(double x) {
  float near = (float)x;
  if (near == x) return near;
  return bit_cast<float>((bit_cast<uint32>(near) - (fabs((double)near) > fabs(x))) | 1);
}

// Integers wrap. No division traps, since a kernel carries on after it has reported a divisor of 0.

// Signed overflow is undefined in C, so the arithmetic is done in an unsigned word.
template <int Bytes> struct Word { typedef uint32 type; };
template <> struct Word<8> { typedef uint64 type; };
template <class T> DEVICE typename Word<sizeof(T)>::type word(T x) { return x; }

template <class T> DEVICE T add(T a, T b) { return (T)(word(a) + word(b)); }
template <class T> DEVICE T subtract(T a, T b) { return (T)(word(a) - word(b)); }
template <class T> DEVICE T multiply(T a, T b) { return (T)(word(a) * word(b)); }
template <class T> DEVICE T negate(T a) { return (T)(0 - word(a)); }
template <class T> DEVICE T absolute(T a) { return a < 0 ? negate(a) : a; }
template <class T> DEVICE bool is_minus_one(T a) { return a < 1 && a == (T)-1; }
template <class T> DEVICE T divide(T a, T b) { return b == 0 ? 0 : is_minus_one(b) ? negate(a) : a / b; }
template <class T> DEVICE T modulo(T a, T b) { return b == 0 || is_minus_one(b) ? 0 : a % b; }
// Whether a division that leaves this remainder has rounded up, as C does for a negative quotient.
template <class T> DEVICE bool cut_upwards(T rest, T b) { return rest != 0 && (rest > 0) != (b > 0); }
template <class T> DEVICE T floor_divide(T a, T b) { return divide(a, b) - cut_upwards(modulo(a, b), b); }

template <class T> DEVICE T floor_modulo(T a, T b) {
  T rest = modulo(a, b);
  return cut_upwards(rest, b) ? rest + b : rest;
}

template <class T> DEVICE T shift_left(T a, T n) { return word(n) < 8 * sizeof(T) ? (T)(word(a) << n) : 0; }

template <class T> DEVICE T shift_right(T a, T n) {
  return word(n) < 8 * sizeof(T) ? a >> n : a >> (8 * sizeof(T) - 1) >> 1;
}

template <class T> DEVICE T power(T base, T exponent) {
  if (exponent < 1 && exponent != 0) return is_minus_one(base) ? (exponent & 1 ? base : 1) : base == 1;
  T result = 1;
  for (; exponent; exponent >>= 1, base = multiply(base, base))
    if (exponent & 1) result = multiply(result, base);
  return result;
}

// For indices that are not negative. A divisor of 0 arises only in the indices of an empty tensor.
template <class T> DEVICE T quotient(T a, T b) { return word(a) / word(b > 1 ? b : (T)1); }
template <class T> DEVICE T rest(T a, T b) { return word(a) % word(b > 1 ? b : (T)1); }
template <class T> DEVICE T broadcast(T a, T b) { return a == 1 ? b : b == 1 || a > b ? a : b; }

// NaN propagates.
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }

template <class T> DEVICE T floor_modulo_float(T a, T b) {
  T rest = (T)fmod((double)a, (double)b);
  return rest == 0 ? (T)copysign(0.0, (double)b) : cut_upwards(rest, b) ? rest + b : rest;
}

// Worked out from the exact remainder, since a / b may round up to a whole number.
template <class T> DEVICE T floor_divide_float(T a, T b) {
  if (b == 0) return a / b;
  T rest = (T)fmod((double)a, (double)b), whole = (a - rest) / b - cut_upwards(rest, b);
  if (whole == 0) return (T)copysign(0.0, (double)(a / b));
  T below = (T)floor((double)whole);
  return whole - below > (T)0.5 ? below + 1 : below;
}

// Checks. A kernel cannot stop its other threads. So the first check to fail fills the report, which the host
// reads later, and the kernel carries on with a harmless value.

struct Report { uint64 check; int64 step, index, extent; };

DEVICE void fail(Report* report, int64 step, int check, int64 index, int64 extent) {
  if (!report) __trap();  // in a caller's graph, whose report nobody would read
  if (atomicCAS(&report->check, 0ull, (uint64)check) != 0) return;
  report->step = step, report->index = index, report->extent = extent;
}

template <class T> DEVICE T divisor(Report* report, int64 step, int check, T value) {
  if (value == 0) fail(report, step, check, 0, 0);
  return value;
}

DEVICE index_t checked(Report* report, int64 step, int check, int64 index, int64 extent) {
  if ((uint64)index < (uint64)extent) return (index_t)index;
  fail(report, step, check, index, extent);
  return 0;
}
