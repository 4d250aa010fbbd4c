// Hopper's TMA, barriers and wgmma, built after machine.cpp. Work in the background is done as late
// as is allowed: a tile arrives when its barrier is waited for, and a product reads its operands when it is.

namespace {

constexpr int kLine = 64, kLineBytes = 128;

struct Map { const uint16_t* start; int64_t length, height, batches, pitch, plane, lines; };
struct Barrier { uint8_t phase, arrivals, missing; int32_t bytes; };
struct Transfer { int to; Map map; int x, y, batch; Barrier* barrier; };
std::vector<Transfer> transfers;

Map* map_in(const void* room) { return (Map*)(((uintptr_t)room + 127) & ~127ull); }
int offset_of(const void* place) { return (const unsigned char*)place - shared_memory; }

// The 16-byte pieces of a line change places by the line's number among eight.
uint16_t& swizzled(int offset) { return *(uint16_t*)(shared_memory + (offset ^ (offset >> 7 & 7) << 4)); }

void end_phase_if_due(Barrier* barrier) {
  if (barrier->missing || barrier->bytes) return;
  barrier->phase ^= 1, barrier->missing = barrier->arrivals;
}

void deliver(const Transfer& transfer) {
  const Map& map = transfer.map;
  for (int line = 0; line < map.lines; ++line)
    for (int i = 0; i < kLine; ++i) {
      const int64_t x = transfer.x + i, y = transfer.y + line;
      const bool inside = x < map.length && y < map.height && transfer.batch < map.batches;
      swizzled(transfer.to + line * kLineBytes + 2 * i) =
          inside ? map.start[transfer.batch * map.plane + y * map.pitch + x] : 0;
    }
  transfer.barrier->bytes -= map.lines * kLineBytes;
  end_phase_if_due(transfer.barrier);
}

void multiply(const Product& product) {
  auto read = [&](int offset) { return (product.is_bfloat16 ? read_bfloat16 : read_float16)(swizzled(offset), 0); };
  const int lane = threadIdx.x % kWarp, top = threadIdx.x / kWarp % 4 * 16 + lane / 4;
  for (int k = 0; k < 16; ++k) {
    const float a[] = {read(product.a + top * kLineBytes + 2 * k), read(product.a + (top + 8) * kLineBytes + 2 * k)};
    for (int i = 0; i < 64; ++i) {
      const int column = i / 2 * 8 + lane % 4 * 2 + i % 2;
      const int across = column / kLine * kLine * kLineBytes + k * kLineBytes + column % kLine * 2;
      const float b = read(product.b + (product.transposed ? across : column * kLineBytes + 2 * k));
      for (int lower = 0; lower < 2; ++lower) product.sums[i / 2 * 4 + lower * 2 + i % 2] += a[lower] * b;
    }
  }
}

}  // namespace

extern "C" {

void write_tensor_map(void* room, void* draft, const void* start, unsigned length, unsigned height,
                      unsigned batches, uint64_t pitch, uint64_t plane, unsigned lines) {
  if (!is_shared(draft, 128) || offset_of(draft) % 128) fail("a tensor map is drafted in aligned shared memory");
  if ((uintptr_t)start % 16 || pitch % 8 || plane % 8) fail("a tensor map needs multiples of 16 bytes");
  if (!length || !height || !batches || lines > 256) fail("a tensor map has an impossible size");
  *map_in(room) = {(const uint16_t*)start, length, height, batches, (int64_t)pitch, (int64_t)plane, lines};
}

void acquire_tensor_map(const void*) { transfers.clear(); }

void copy_tile(void* to, const void* room, int x, int y, int batch, Barrier* barrier) {
  const Map& map = *map_in(room);
  if (!is_shared(to, map.lines * kLineBytes) || offset_of(to) % 1024) fail("a swizzled tile is misplaced");
  memset(to, kPoison, map.lines * kLineBytes);
  transfers.push_back({offset_of(to), map, x, y, batch, barrier});
}

void create_barrier(Barrier* barrier, unsigned arrivals) { *barrier = {0, (uint8_t)arrivals, (uint8_t)arrivals, 0}; }

void expect_bytes(Barrier* barrier, unsigned bytes) {
  if (!barrier->missing) fail("more arrivals than a barrier expects");
  barrier->bytes += bytes, --barrier->missing;
  end_phase_if_due(barrier);
}

void wait_for_phase(Barrier* barrier, unsigned parity) {
  do {
    suspend(kPolling, SITE);
    std::erase_if(transfers, [&](const Transfer& each) { return each.barrier == barrier && (deliver(each), true); });
  } while (barrier->phase == parity);
  ++progress;
}

void queue_wgmma(float* sums, const void* a, const void* b, bool is_bfloat16, bool transposed) {
  current->products.push_back({sums, offset_of(a), offset_of(b), current->product_groups, is_bfloat16, transposed});
}

void commit_wgmma() { ++current->product_groups; }

void finish_wgmma(int pending) {
  const int done = current->product_groups - pending;
  std::erase_if(current->products, [&](const Product& each) { return each.group < done && (multiply(each), true); });
  meet([](Thread*) {}, SITE, nullptr, nullptr, nullptr);
}

}
