// Writes a matmul's packed input: rows padded to whole steps, and a factor for each row's results.

#if HALVES
@group(0) @binding(auto) var<storage, read_write> packed: array<vec2<u32>>;
#else
@group(0) @binding(auto) var<storage, read_write> packed: array<vec4<f32>>;
#end
@group(0) @binding(auto) var<storage, read_write> row_factors: array<f32>;

const QUADS = PADDED_COLUMNS / 4u;

fn pack_quad(row: u32, quad: u32, values: vec4<f32>) {
#if HALVES
    packed[row * QUADS + quad] = narrow(values);
#else
    packed[row * QUADS + quad] = values;
#end
}
