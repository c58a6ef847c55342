// Each head is copied into scratch as float32 in the microkernel's layouts, and a block of queries at a time
// meets the keys that it can see. No matrix of all queries by all keys is ever stored.

#include "compute/attention.h"

#include <array>
#include <utility>

#include "compute/copy.h"
#include "compute/microkernel.h"
#include "compute/planning.h"
#include "compute/softmax_rows.h"
#include "compute/threads.h"

namespace lockstep::compute {
namespace {

/// The operands, in order. The forward pass has its mask in the place of the output's gradient.
enum Role {
  Query,
  Key,
  Value,
  Output,
  Logsumexp,
  OutputGradient,
  QueryGradient,
  KeyGradient,
  ValueGradient,
  Mask
};

template <class T>
class AttentionKernel final : public Kernel {
 public:
  AttentionKernel(const Attention& attention, int threads)
      : attention_(attention),
        threads_(threads),
        parts_(parts_for(multiplications(attention.batch),
                         std::min<int64_t>(threads, attention.batch * key_heads()))),
        panel_(tiling().panel),
        row_(round_up(attention.width, kLine)),
        // Short blocks leave out more of what causality masks.
        query_block_(even_block(attention.queries,
                                attention.causal && attention.queries <= 256 ? kLine : kRowChunk, kLine)),
        key_block_(attention.backward ? even_block(attention.keys, 256, kLine) : attention.keys),
        score_row_(spread(key_block_)) {
    const int64_t by_keys = round_up(key_block_, std::max(panel_, kLine)) * row_,
                  by_queries = query_block_ * row_;
    const auto reserve = [&](int64_t floats) {
      return std::exchange(part_floats_, part_floats_ + spread(floats));
    };
    keys_across_ = reserve(by_keys);
    rows_ = reserve(by_keys);
    queries_ = reserve(by_queries);
    outputs_ = reserve(by_queries);
    scores_ = reserve(query_block_ * score_row_);
    if (attention.has_mask) mask_ = reserve(query_block_ * score_row_);
    if (!attention.backward) return;
    values_across_ = reserve(by_keys);
    key_sums_ = reserve(by_keys);
    value_sums_ = reserve(by_keys);
    query_sums_ = reserve(attention.sharing * attention.queries * row_);
    score_gradients_ = reserve(query_block_ * score_row_);
    dots_ = reserve(attention.sharing * attention.queries);
  }

  size_t scratch_bytes() const override { return parts_ * part_floats_ * sizeof(float); }
  int64_t grain() const override { return divide_up<int64_t>(parts_, key_heads()); }

  void run(Operands operands, std::byte* scratch, int64_t /*first*/, int64_t count) const override {
    const int64_t heads = count * key_heads();
    const int parts = parts_for(multiplications(count), parts_);
    in_parts(threads_, parts, [&](int part) {
      for (int64_t i = boundary(heads, part, parts); i < boundary(heads, part + 1, parts); ++i) {
        const Head head = {operands, i / key_heads(), i % key_heads() * attention_.sharing,
                           as(scratch) + part * part_floats_};
        attention_.backward ? backward(head) : forward(head);
      }
    });
  }

 private:
  struct Head {
    Operands operands;
    int64_t sample, index;
    float* room;

    Head next(int64_t count) const { return {operands, sample, index + count, room}; }
  };

  int64_t key_heads() const { return attention_.heads / attention_.sharing; }

  int64_t multiplications(int64_t samples) const {
    return samples * attention_.heads * attention_.queries * attention_.keys * attention_.width * 2;
  }

  template <class Element = const T>
  View<Element> rows_of(const Head& head, Role role, int64_t position) const {
    const Attention& a = attention_;
    const HeadStrides strides = std::array{
        a.query,          a.key,          a.value,          a.output, a.logsumexp, a.output_gradient,
        a.query_gradient, a.key_gradient, a.value_gradient, a.mask}[role];
    Element* data = as<Element>(head.operands[role == Mask && !a.backward ? OutputGradient : role]);
    const bool is_shared = role == Key || role == Value || role == KeyGradient || role == ValueGradient;
    const int64_t index = is_shared ? head.index / a.sharing : head.index;
    return {data + head.sample * strides.batch + index * strides.head + position * strides.position,
            strides.position};
  }

  float* fetch(const Head& head, Role role, int64_t first, int64_t count, int64_t place) const {
    copy({head.room + place, row_}, rows_of(head, role, first), count, attention_.width);
    return head.room + place;
  }

  void deliver(const Head& head, Role role, int64_t first, int64_t count, int64_t place) const {
    copy(rows_of<T>(head, role, first), View<const float>{head.room + place, row_}, count, attention_.width);
  }

  void fetch_across(const Head& head, Role role, int64_t first, int64_t count, int64_t place) const {
    pack_panels(head.room + place, panel_, panel_ * attention_.width, rows_of(head, role, first).transposed(),
                attention_.width, count);
  }

  /// The queries from `query` against those of `keys` keys from `key` that any of them sees.
  Scores scores_at(const Head& head, int64_t query, int64_t key, int64_t keys) const {
    const int64_t queries = std::min(query_block_, attention_.queries - query);
    Scores scores = {head.room + scores_, nullptr, score_row_, queries, keys, keys, attention_.scale};
    if (attention_.causal) {
      scores.seen_by_first = query + 1 - key;
      scores.columns = std::min(keys, query + queries - key);
    }
    if (attention_.has_mask) {
      copy({head.room + mask_, score_row_}, rows_of(head, Mask, query).from(0, key), queries, scores.columns);
      scores.mask = head.room + mask_;
    }
    return scores;
  }

  /// to[queries, keys] = rows[queries, width] x across[width, keys]
  void compare(const Scores& scores, float* to, const float* rows, const float* across) const {
    multiply({.m = scores.rows,
              .n = scores.columns,
              .k = attention_.width,
              .a = rows,
              .a_row = row_,
              .b = across,
              .b_step = panel_,
              .b_panel = panel_ * attention_.width,
              .c = to,
              .c_row = score_row_});
  }

  /// to[m, width] = weights[m, k] x rows[k, width]
  void mix(float* to, View<const float> weights, const float* rows, int64_t m, int64_t k,
           bool accumulate) const {
    multiply({.m = m,
              .n = attention_.width,
              .k = k,
              .a = weights.data,
              .a_row = weights.row,
              .a_step = weights.column,
              .b = rows,
              .b_step = row_,
              .c = to,
              .c_row = row_,
              .accumulate = accumulate});
  }

  /// These two take the first of the heads that share their keys, and do them all.
  void forward(const Head& first) const {
    const int64_t keys = attention_.causal ? std::min(attention_.keys, attention_.queries) : attention_.keys;
    fetch_across(first, Key, 0, keys, keys_across_);
    const float* values = fetch(first, Value, 0, keys, rows_);
    for (Head head = first; head.index < first.index + attention_.sharing; ++head.index) {
      for (int64_t query = 0; query < attention_.queries; query += query_block_) {
        const Scores scores = scores_at(head, query, 0, keys);
        compare(scores, scores.data, fetch(head, Query, query, scores.rows, queries_),
                head.room + keys_across_);
        softmax_rows(scores, rows_of<float>(head, Logsumexp, query));
        mix(head.room + outputs_, {scores.data, score_row_}, values, scores.rows, scores.columns, false);
        deliver(head, Output, query, scores.rows, outputs_);
      }
    }
  }

  void backward(const Head& first) const {
    for (int64_t key = 0; key < attention_.keys; key += key_block_) {
      const int64_t keys = std::min(key_block_, attention_.keys - key);
      fetch_across(first, Key, key, keys, keys_across_);
      fetch_across(first, Value, key, keys, values_across_);
      fetch(first, Key, key, keys, rows_);
      std::fill_n(first.room + key_sums_, keys * row_, 0.0F);
      std::fill_n(first.room + value_sums_, keys * row_, 0.0F);
      for (int64_t i = 0; i < attention_.sharing; ++i) add_gradients(first.next(i), key, keys);
      deliver(first, KeyGradient, key, keys, key_sums_);
      deliver(first, ValueGradient, key, keys, value_sums_);
    }
    for (int64_t i = 0; i < attention_.sharing; ++i)
      deliver(first.next(i), QueryGradient, 0, attention_.queries,
              query_sums_ + i * attention_.queries * row_);
  }

  /// Of one head, with the block of keys that is in scratch.
  void add_gradients(const Head& head, int64_t key, int64_t keys) const {
    float* const room = head.room;
    for (int64_t query = attention_.causal ? key : 0; query < attention_.queries; query += query_block_) {
      const int64_t place = head.index % attention_.sharing * attention_.queries + query;
      const Scores scores = scores_at(head, query, key, keys);
      const float* gradients = fetch(head, OutputGradient, query, scores.rows, outputs_);
      if (key == 0)
        dot_rows(room + dots_ + place, gradients, fetch(head, Output, query, scores.rows, queries_), row_,
                 scores.rows, attention_.width);
      const float* queries = fetch(head, Query, query, scores.rows, queries_);
      float* const changes = room + score_gradients_;
      compare(scores, scores.data, queries, room + keys_across_);
      compare(scores, changes, gradients, room + values_across_);
      softmax_gradient_rows(scores, changes, rows_of<const float>(head, Logsumexp, query),
                            room + dots_ + place);
      mix(room + value_sums_, {scores.data, 1, score_row_}, gradients, scores.columns, scores.rows, true);
      mix(room + key_sums_, {changes, 1, score_row_}, queries, scores.columns, scores.rows, true);
      mix(room + query_sums_ + place * row_, {changes, score_row_}, room + rows_, scores.rows, scores.columns,
          key > 0);
    }
  }

  Attention attention_;
  int threads_, parts_;
  int64_t panel_, row_, query_block_, key_block_, score_row_;
  int64_t part_floats_ = 0;
  // Places in a part's scratch. `rows_` holds values going forward, and keys going backward.
  int64_t keys_across_, rows_, queries_, outputs_, scores_, mask_ = 0;
  int64_t values_across_ = 0, key_sums_ = 0, value_sums_ = 0, query_sums_ = 0, score_gradients_ = 0,
          dots_ = 0;
};

}  // namespace

std::unique_ptr<Kernel> plan(const Attention& attention, int threads) {
  if (std::min({attention.batch, attention.heads, attention.queries, attention.keys, attention.width}) < 1)
    return nullptr;
  if (attention.dtype == kernels::DType::Float32)
    return std::make_unique<AttentionKernel<float>>(attention, threads);
  if (attention.dtype == kernels::DType::BFloat16)
    return std::make_unique<AttentionKernel<BFloat16>>(attention, threads);
  return nullptr;
}

}  // namespace lockstep::compute
