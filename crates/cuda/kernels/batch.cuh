// The records of the encoded batch (graph/src/encoding.rs). A step's first launch copies them from
// the host and ends before any other starts, so kernels may read them before `await_inputs`.
#pragma once
#include "common.cuh"

// A sequence's page table for state group g starts at pages[first + g * length].
struct PageTables {
  int first, length;
};

struct Token {
  u32 id;
  int position;
  PageTables tables;
  u32 coordinates[4];
  int last_visible;  // In a layer whose mask is by row.
  u32 is_patch;
  int own_row;  // Among the patches, or among the text.
  u32 padding;
};

constexpr int MAX_DECODE_ROWS = 8;
constexpr u32 NO_SLOT = 0xffffffff;

// Consecutive rows of one sequence: a query tile, or all the rows of a decode.
struct QueryTile {
  int row, rows, position;
  PageTables tables;
  int sequence_row, sequence_rows;         // All of the sequence's rows in this step.
  u32 read_slot, write_slot;               // Of its recurrent state.
  u32 row_slots[MAX_DECODE_ROWS - 1];      // Where the state after each row is kept, or NO_SLOT.
  int min_last_visible, max_last_visible;  // Over its rows, in a layer whose mask is by row.
};

struct Output {
  int row, target;
  u32 top_k, seed;
  float temperature, top_p, min_p;
  u32 top_log_probs;
  u32 biases_at, bias_count, mask_at;  // In words from the batch's start. A mask at 0 is none.
  int pooled;
};

struct Bias {
  u32 token;
  float amount, penalty;
};
