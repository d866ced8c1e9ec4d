// The layout of a panel: TOKENS rows of activations, as a matmul's operand B.
//
// A panel is a list of stages. A stage has a line of 128 bytes for each row, already in the tensor
// cores' swizzle, so a plain copy brings it into shared memory. With FP8_BY_GROUP, an f32 scale for
// each line follows.
#pragma once
#include "common.cuh"

// Mirrors `PanelFormat` in src/ops/panels.rs.
enum PanelFormat { F16, FP8_BY_ROW, FP8_BY_GROUP };

constexpr int LINE_BYTES = 128;
constexpr int STAGE_COLUMNS = PANEL_FORMAT == F16 ? LINE_BYTES / 2 : LINE_BYTES;
// The swizzle needs stages to start at multiples of 1,024 bytes.
constexpr int STAGE_BYTES = TOKENS * LINE_BYTES + (PANEL_FORMAT == FP8_BY_GROUP ? 1024 : 0);

// Where a byte of a row's line lies in its stage.
INLINE u32 swizzled(u32 token, u32 byte) { return token * LINE_BYTES + (byte ^ token % 8 * 16); }
