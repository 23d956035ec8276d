#pragma once

#include "common/backend.hpp"
#include "cuda/driver.hpp"

namespace wholestore::gpu {

// A bad id that a kernel met. It lies in pinned host memory, so the host reads it without a wait.
struct alignas(16) BadId {
  int64_t id;
  int64_t rows_plus_one;  // 0 while there is none

  static constexpr int64_t kOffsets = -1;  // in place of that, where `id` is a malformed bag
};

class CudaBackend final : public Gpu {
 public:
  explicit CudaBackend(int ordinal);

  void gather(const TableView&, IdView, DenseRows, Skips, const Execution&) override;
  void gather_decoded(const CodedTable&, IdView, float*, bool, const Execution&) override;
  size_t gather_workspace(const TableView&, int64_t, const Execution&) override;
  void pack_bags(std::span<const FeatureBags>, const PackedArrays&, const Execution&) override;
  void label_ids(const PackedBags&, const IdLabels&, const Execution&) override;
  void pool(const PooledLookup&, std::span<const Feature>, const Execution&) override;
  size_t scatter(const TableView&, IdView, DenseRows, bool, const Execution&) override;
  size_t scatter_add(const TableView&, IdView, const std::byte*, const Execution&) override;
  size_t route(const Routing&, IdView, Skips, const Route&, const Execution&) override;
  void stack_ids(std::span<const StackedLookup>, int64_t*, const Execution&) override;
  void stack_labelled_ids(const LabelledIds&, int64_t*, const Execution&) override;
  void fill_normal(const TableView&, NormalRows, const Execution&) override;
  void find_keys(const KeyFinding&, const Execution&) override;
  void index_keys(const KeyIndex&, std::span<const int64_t>, int64_t, const Execution&) override;
  void list_keys(const KeyListing&, const Execution&) override;
  size_t survey_keys(const KeySurvey&, const Execution&) override;
  size_t change_keys(const KeyChange&, const Execution&) override;
  size_t number_keys(const KeyNumbering&, const Execution&) override;
  void probe_cache(const CacheView&, const CacheProbe&, const Execution&) override;
  void fill_cache(const CacheView&, const CacheProbe&, const std::byte*, int,
                  const Execution&) override;
  void age_cache(const CacheView&, Ageing, const Execution&) override;
  size_t sum_gradients(const GradientGroups&, float*, const Execution&) override;
  size_t update_rows(std::span<const TableUpdate>, const GradientGroups&, const int64_t*,
                     const Execution&) override;
  size_t draw(const Frontier&, const Picks&, const Execution&) override;
  size_t sample(const SampleJob&, const Execution&) override;
  size_t address(const Addressing&, const Execution&) override;
  size_t relabel(const NodeList&, const Arrivals&, int64_t*, const Execution&) override;
  size_t induce(const NodeSets&, const InducedEdges&, const Execution&) override;
  void walk(const Walks&, const Execution&) override;
  void raise_deferred() override;

  std::string uuid() override;
  bool shares_memory() override;
  bool can_map(const std::string& uuid) override;
  size_t free_bytes() override;
  void hash_rows(const RowHashes&, const Execution&) override;
  void synchronize() override;

  size_t granularity() override;
  Handle create(size_t bytes) override;
  int export_descriptor(Handle) override;
  Handle import_descriptor(int descriptor, size_t bytes) override;
  void release(Handle) noexcept override;
  std::byte* reserve(size_t bytes) override;
  void unreserve(std::byte* address, size_t bytes) noexcept override;
  void map(std::byte* address, size_t bytes, Handle) override;
  void unmap(std::byte* address, size_t bytes) noexcept override;
  std::byte* pin(std::byte* address, size_t bytes, bool read_only) override;
  void unpin(std::byte* address) noexcept override;

 private:
  bool has(CUdevice_attribute) const;

  int ordinal_;
  CUdevice device_;
  CUcontext context_;  // the primary one, which torch, CuPy and RMM use too
  volatile BadId* bad_id_on_host_;
  BadId* bad_id_;
};

}  // namespace wholestore::gpu
