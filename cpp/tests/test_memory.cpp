#include <unistd.h>

#include <atomic>
#include <thread>

#include "backends.hpp"
#include "controls.hpp"
#include "cpu/buffer_pool.hpp"
#include "cpu/memory.hpp"

using namespace wholestore;
using namespace wholestore::test;

TEST_CASE("a segment shows in every region that maps it, and outlives its maker") {
  SegmentDriver* driver = &cpu::host_segments();
  SUBCASE("host") {}
  SUBCASE("emulated") { driver = &emulated_gpu(); }
  constexpr size_t kSize = cpu::kHugePage;
  {
    Region importer(*driver, 2 * kSize);
    {
      Region maker(*driver, kSize);
      const int descriptor = maker.create_segment(0, kSize);
      importer.import_segment(kSize, kSize, descriptor);
      CHECK_THROWS_AS(importer.import_segment(2 * kSize, kSize, descriptor), Error);
      close(descriptor);
      maker.data()[kSize - 1] = std::byte{9};
    }
    CHECK(importer.data()[2 * kSize - 1] == std::byte{9});
  }
  CHECK(emulator_count("handles") + emulator_count("mappings") + emulator_count("reservations") ==
        0);
}

TEST_CASE("committed host memory is zero, cannot be shrunk, and can be pinned") {
  const size_t size = 2 * cpu::kHugePage + getpagesize();
  {
    Region region(cpu::host_segments(), size);
    const int descriptor = region.create_segment(0, size);
    cpu::commit(descriptor, 0, region.data(), size, 2);
    CHECK(ftruncate(descriptor, 0) != 0);
    close(descriptor);
    CHECK(std::count(region.data(), region.data() + size, std::byte{0}) == size);
    region.pin(emulated_gpu())[size - 1] = std::byte{1};
    CHECK(region.data()[size - 1] == std::byte{1});
  }
  CHECK(emulator_count("pinned") == 0);
}

TEST_CASE("a buffer is reused only after its last owner has let go, and only where it suits") {
  constexpr size_t kSize = 1 << 20;
  cpu::trim_buffers();
  auto owner = cpu::new_buffer(kSize), second_owner = owner;
  const void* address = owner.get();
  owner.reset();
  CHECK(!cpu::reuse_buffer(kSize));
  second_owner.reset();
  CHECK(!cpu::reuse_buffer(2 * kSize));
  CHECK(!cpu::reuse_buffer(kSize / 4));
  CHECK(cpu::reuse_buffer(kSize + 100).get() == address);
  cpu::trim_buffers();
  CHECK(!cpu::reuse_buffer(kSize));
}

TEST_CASE("the thread pool runs each task once, for several callers at a time") {
  std::atomic<int> wrong = 0;
  const auto call_often = [&] {
    for (int round = 0; round < 300; ++round) {
      std::vector<int> runs(round);
      cpu::run_tasks(1 + round % 5, round, [&](int64_t task) { ++runs[task]; });
      wrong += std::ranges::count(runs, 1) != round;
    }
  };
  {
    const std::jthread first(call_often), second(call_often);
  }
  CHECK(wrong == 0);
}
