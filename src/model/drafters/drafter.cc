#include "model/drafters/drafter.h"

namespace hadal {

DraftRows::DraftRows(Builder& builder)
    : tokens_(builder.RowValues("draft tokens")),
      slots_(builder.RowValues("draft slots")),
      positions_(builder.RowValues("draft positions")),
      offsets_(builder.RowValues("draft offsets")),
      picked_(builder.RowValues("picked drafts")) {}

Batch DraftRows::Build(Backend& backend, const DraftArgs& args, const Shape& shape) const {
  backend.BuildRows({.num_sequences = args.num_sequences,
                     .sequence_slots = args.sequence_slots,
                     .rows_per_sequence = shape.rows_per_sequence,
                     .first = shape.first,
                     .position_shift = shape.position_shift,
                     .progress = args.progress,
                     .tokens = tokens_,
                     .slots = slots_,
                     .positions = positions_,
                     .offsets = offsets_});
  const int num_tokens = args.num_sequences * shape.rows_per_sequence;
  return {.num_tokens = num_tokens,
          .num_decode_tokens = num_tokens,
          .rows_per_decode = shape.rows_per_sequence,
          .position_limit = args.position_limit,
          .slots = slots_,
          .positions = positions_,
          .offsets = offsets_,
          .page_table = args.page_table};
}

void DraftRows::Pick(Backend& backend, const DraftArgs& args, int draft) const {
  backend.ArgMax({.logits = LogitsOf(args, draft), .out = picked_});
  backend.CopyRows({.x = Tensor::Dense(picked_, DType::kI32, args.num_sequences, 1),
                    .out = args.progress.pending.Cols(draft + 1, 1),
                    .count = args.num_sequences,
                    .out_rows = args.sequence_slots});
}

Tensor LogitsOf(const DraftArgs& args, int draft) {
  Tensor logits = args.logits.Rows(draft, args.num_sequences);
  logits.stride *= args.num_drafts;
  return logits;
}

}  // namespace hadal
