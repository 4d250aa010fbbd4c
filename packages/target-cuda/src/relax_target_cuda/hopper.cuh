// Hopper's instructions, for the kernels that use them. They exist only on sm_90a. Built for another GPU
// these functions are empty, and the launches that call them are never made.

#ifdef __CUDACC_RTC__
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HOPPER(...) asm volatile(__VA_ARGS__)
#else
#define HOPPER(...)
#endif

// Tensor maps

// A map lies at the first multiple of 128 bytes in the room that it is given.
DEVICE uint64 map_in(const uint8* room) { return ((uint64)room + 127) & ~127ull; }

#define MAP_FIELD(field, width, value) "tensormap.replace.tile." field ".shared::cta.b1024." width " [%0], " value ";"

// One warp describes a batch of matrices of 16-bit elements, to be copied in tiles of `lines` by 64. A map's
// bits are not documented. So its fields are set in a zeroed draft in shared memory, which is then published.
DEVICE void write_tensor_map(uint8* room, uint8* draft, const void* start, uint32 length, uint32 height,
                             uint32 batches, uint64 pitch, uint64 plane, uint32 lines) {
  ((uint32*)draft)[threadIdx.x] = 0;
  __syncwarp();
  if (threadIdx.x == 0)
    HOPPER(MAP_FIELD("global_address", "b64", "%1") MAP_FIELD("rank", "b32", "2")  // one less than it is
           MAP_FIELD("box_dim", "b32", "0, 64") MAP_FIELD("box_dim", "b32", "1, %7")
           MAP_FIELD("box_dim", "b32", "2, 1") MAP_FIELD("global_dim", "b32", "0, %2")
           MAP_FIELD("global_dim", "b32", "1, %3") MAP_FIELD("global_dim", "b32", "2, %4")
           MAP_FIELD("global_stride", "b64", "0, %5") MAP_FIELD("global_stride", "b64", "1, %6")
           MAP_FIELD("element_stride", "b32", "0, 1") MAP_FIELD("element_stride", "b32", "1, 1")
           MAP_FIELD("element_stride", "b32", "2, 1") MAP_FIELD("elemtype", "b32", "1")  // 16 bits
           MAP_FIELD("interleave_layout", "b32", "0") MAP_FIELD("swizzle_mode", "b32", "3")  // 128 bytes
           MAP_FIELD("fill_mode", "b32", "0")  // zeros past the ends
           :: "r"(shared_address(draft)), "l"(start), "r"(length), "r"(height), "r"(batches), "l"(pitch * 2),
              "l"(plane * 2), "r"(lines) : "memory");
  __syncwarp();
  HOPPER("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;"
         :: "l"(map_in(room)), "r"(shared_address(draft)) : "memory");
}

// TMA caches maps by their address, and the same workspace holds other maps for other products. This fence
// drops the old one. Some releases of ptxas do not wait for it, but do wait for an empty group of bulk copies.
DEVICE void acquire_tensor_map(const uint8* room) {
  HOPPER("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;"
         "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" :: "l"(map_in(room)) : "memory");
}

// Start copying the tile whose corner is at these coordinates. `barrier` is told of its bytes as they arrive.
DEVICE void copy_tile(void* to, const uint8* room, int x, int y, int batch, uint64* barrier) {
  HOPPER("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
         :: "r"(shared_address(to)), "l"(map_in(room)), "r"(x), "r"(y), "r"(batch), "r"(shared_address(barrier))
         : "memory");
}

// Barriers in shared memory. A phase ends when enough threads have arrived, and all the bytes that they expect.

// The fence shows the new barrier to TMA, which does not see ordinary stores otherwise.
DEVICE void create_barrier(uint64* barrier, uint32 arrivals) {
  HOPPER("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;"
         :: "r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

DEVICE void arrive(uint64* barrier) {
  HOPPER("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(barrier)) : "memory");
}

DEVICE void expect_bytes(uint64* barrier, uint32 bytes) {
  HOPPER("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// A whole warp waits. After some twenty seconds the phase will never end, and an error is better than a hang.
DEVICE void wait_for_phase(uint64* barrier, uint32 parity) {
  uint32 done = 0;
  for (const int64 start = clock64(); !done;) {
    HOPPER("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
           : "=r"(done) : "r"(shared_address(barrier)), "r"(parity) : "memory");
    if (!done && clock64() - start > 1ll << 35) __trap();
  }
  __syncwarp();
}

// wgmma

DEVICE int32 of_first_lane(int32 x) { return __shfl_sync(~0u, x, 0); }

// How wgmma is told of a tile in shared memory: its address and two strides, in units of 16 bytes, and in
// the top bits the swizzle of 128 bytes. Groups of eight lines lie 1024 bytes apart. In a transposed tile, the
// squares of 64 columns lie 8192 bytes apart. In any other, that stride is not used.
DEVICE uint64 descriptor(const void* tile, bool transposed) {
  const uint64 leading = transposed ? 8192 : 16, stride = 1024;
  return (shared_address(tile) & 0x3FFFF) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | 1ull << 62;
}

DEVICE void begin_wgmma() { HOPPER("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmma() { HOPPER("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending> DEVICE void wait_for_wgmma() {
  __syncwarp();
  HOPPER("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

#define SUMS4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS16(i) SUMS4(i), SUMS4(i + 4), SUMS4(i + 8), SUMS4(i + 12)
#define SUMS64(i) SUMS16(i), SUMS16(i + 16), SUMS16(i + 32), SUMS16(i + 48)
#define SUM_NAMES \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// Four warps start adding a product of 64 by 16 and 16 by 256 elements to their sums. The last operands say:
// add to the old sums, negate neither matrix, and transpose only the second, if at all.
#define WGMMA(name, type)                                                                             \
  template <bool Transposed> DEVICE void name(float* sums, const void* a, const void* b) {            \
    HOPPER("{ .reg .pred add; setp.eq.u32 add, 0, 0; "                                                \
           "wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " "                           \
           "{" SUM_NAMES "}, %128, %129, add, 1, 1, 0, %130; }"                                       \
           : SUMS64(0), SUMS64(64)                                                                    \
           : "l"(descriptor(a, false)), "l"(descriptor(b, Transposed)), "n"((int)Transposed));        \
  }
WGMMA(wgmma_float16, "f16")
WGMMA(wgmma_bfloat16, "bf16")
#endif
