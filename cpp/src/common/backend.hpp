#pragma once

#include <memory>
#include <string>

#include "common/cache.hpp"
#include "common/codec.hpp"
#include "common/execution.hpp"
#include "common/normal.hpp"
#include "common/optimizer.hpp"
#include "common/pooling.hpp"
#include "common/region.hpp"
#include "common/routing.hpp"
#include "common/row_hashes.hpp"
#include "common/sampling.hpp"
#include "common/stacking.hpp"

namespace wholestore {

// keys.hpp and key_store.hpp have these, which few files need.
struct KeyChange;
struct KeyFinding;
struct KeyIndex;
struct KeyListing;
struct KeyNumbering;
struct KeySurvey;

// The operations on rows. A call takes fewer than 2^31 ids. The CPU backend throws on a bad id
// before it touches memory; a GPU skips the id and keeps it for `raise_deferred`.
class Backend : public Sampling, public Pooler {
 public:
  virtual void gather(const TableView& table, IdView ids, DenseRows out, Skips,
                      const Execution&) = 0;
  virtual void gather_decoded(const CodedTable& table, IdView ids, float* out, bool skip_negative,
                              const Execution&) = 0;
  // The workspace that makes a gather of so many ids faster. It works with none too.
  virtual size_t gather_workspace(const TableView&, int64_t, const Execution&) { return 0; }
  // The last of equal ids wins.
  virtual size_t scatter(const TableView& table, IdView ids, DenseRows values, bool assume_unique,
                         const Execution&) = 0;
  // Equal ids add up in order. The values have the table's element type.
  virtual size_t scatter_add(const TableView& table, IdView ids, const std::byte* values,
                             const Execution&) = 0;
  // Bad ids are reported in the summary.
  virtual size_t route(const Routing&, IdView ids, Skips, const Route&, const Execution&) = 0;
  // Writes the stacked ids of one lookup after another.
  virtual void stack_ids(std::span<const StackedLookup>, int64_t* out, const Execution&) = 0;
  virtual void stack_labelled_ids(const LabelledIds&, int64_t* out, const Execution&) = 0;
  // For a table in one address range.
  virtual void fill_normal(const TableView& table, NormalRows, const Execution&) = 0;

  virtual void find_keys(const KeyFinding&, const Execution&) = 0;
  // Gives distinct keys that the index lacks the slots from `first_slot` on.
  virtual void index_keys(const KeyIndex&, std::span<const int64_t> keys, int64_t first_slot,
                          const Execution&) = 0;
  virtual void list_keys(const KeyListing&, const Execution&) = 0;
  virtual size_t survey_keys(const KeySurvey&, const Execution&) = 0;
  virtual size_t change_keys(const KeyChange&, const Execution&) = 0;
  virtual size_t number_keys(const KeyNumbering&, const Execution&) = 0;

  // Counts a use of each id, and finds where it lies.
  virtual void probe_cache(const CacheView&, const CacheProbe&, const Execution&) = 0;
  // Offers the wanted misses of a probe, whose rows lie in `rows` by now. Each counts as used at
  // least `uses` times.
  virtual void fill_cache(const CacheView&, const CacheProbe&, const std::byte* rows, int uses,
                          const Execution&) = 0;
  virtual void age_cache(const CacheView&, Ageing, const Execution&) = 0;

  // Writes each group's scaled sum to a row of `out`. After a route that met a bad id, this and
  // `update_rows` report that id and write nothing.
  virtual size_t sum_gradients(const GradientGroups&, float* out, const Execution&) = 0;
  // Sums each group and updates its row of the stacked shard, in one pass. `shard_rows` ascends.
  virtual size_t update_rows(std::span<const TableUpdate>, const GradientGroups&,
                             const int64_t* shard_rows, const Execution&) = 0;

  virtual void raise_deferred() {}
};

// A backend with memory of its own.
class Gpu : public Backend, public SegmentDriver, public HostPinner {
 public:
  virtual std::string uuid() = 0;
  // Whether segments can be created and passed to other processes.
  virtual bool shares_memory() = 0;
  // Whether this GPU can map the memory of the GPU with that UUID.
  virtual bool can_map(const std::string& uuid) = 0;
  virtual size_t free_bytes() = 0;
  virtual void hash_rows(const RowHashes&, const Execution&) = 0;
  // Waits for every stream.
  virtual void synchronize() = 0;
};

Backend& cpu_backend();

// Loads the CUDA backend's library. Its GPUs live as long as the process.
Gpu& open_gpu(const std::string& library, int ordinal);

}  // namespace wholestore

extern "C" wholestore::Gpu* wholestore_open_gpu(int ordinal);
