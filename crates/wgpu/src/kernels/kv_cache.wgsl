// The paged KV cache of one layer: its layout, its formats, and reading it.
//
// Within one KV head's part of a page, keys are stored [octet][position] and values
// [position][octet], so that the loads of neighbouring threads coalesce. With CACHE_F16 or
// CACHE_INT8, a scale per position follows, which its key or value was divided by.
//
// With LATENT, the values are the latents, and the keys are only their rotated part, of KEY_OCTETS.

const QUADS = HEAD_DIM / 4u;
const OCTETS = HEAD_DIM / 8u;

// The largest magnitude, or a NaN if there is one: magnitudes sort as their bits do.
fn octet_absmax(octet: mat2x4<f32>) -> f32 {
    let low = bitcast<vec4<u32>>(octet[0]) & vec4(0x7fffffffu);
    let bits = max(low, bitcast<vec4<u32>>(octet[1]) & vec4(0x7fffffffu));
    return bitcast<f32>(max(max(bits.x, bits.y), max(bits.z, bits.w)));
}

// The power of two nearest to 1 whose division brings a head with this largest element into f16's
// range.
fn f16_scale(largest: f32) -> f32 {
    let biased = bitcast<u32>(largest) >> 23u;
    let scale = 127u + biased - clamp(biased, MIN_BIASED_EXPONENT, MAX_BIASED_EXPONENT);
    return select(bitcast<f32>(max(scale, 127u - MAX_SCALE_EXPONENT) << 23u), 1.0, biased == 0u);
}

// Divides an octet by a power of two, exactly, and rounds it to f16.
fn scaled_halves(octet: mat2x4<f32>, scale: f32) -> vec4<u32> {
    let factor = bitcast<f32>((254u << 23u) - bitcast<u32>(scale));
    return vec4(narrow(factor * octet[0]), narrow(factor * octet[1]));
}

#if CACHE_INT8
// A word has a quad's elements 0, 2, 1 and 3, each with 128 added.
alias Octet = vec2<u32>;

fn cache_scale(largest: f32) -> f32 {
    let least = bitcast<f32>((127u - MAX_SCALE_EXPONENT) << 23u);
    return select(max(largest / 127.0, least), largest, bitcast<u32>(largest) >= 0x7f800000u);
}

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
fn pack_octet(octet: mat2x4<f32>, scale: f32) -> Octet {
    let low = bitcast<vec4<u32>>(octet[0].xzyw / scale + 12583040.0);
    return vec2(pack4xU8(low), pack4xU8(bitcast<vec4<u32>>(octet[1].xzyw / scale + 12583040.0)));
}

// Under this exponent, a byte is the f32 2^23 + byte. That is quicker than a conversion.
fn unpack_quad(word: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(unpack4xU8(word).xzyw | vec4(0x4b000000u)) - 8388736.0;
}

fn unpack_octet(octet: Octet) -> mat2x4<f32> {
    return mat2x4(unpack_quad(octet.x), unpack_quad(octet.y));
}
#elif CACHE_F16
alias Octet = vec4<u32>;

fn cache_scale(largest: f32) -> f32 {
    return f16_scale(largest);
}

fn pack_octet(octet: mat2x4<f32>, scale: f32) -> Octet {
    return scaled_halves(octet, scale);
}

fn unpack_octet(octet: Octet) -> mat2x4<f32> {
    return mat2x4(widen(octet.xy), widen(octet.zw));
}
#else
alias Octet = mat2x4<f32>;

fn cache_scale(largest: f32) -> f32 {
    return 1.0;
}

fn pack_octet(octet: mat2x4<f32>, scale: f32) -> Octet {
    return octet;
}

fn unpack_octet(octet: Octet) -> mat2x4<f32> {
    return octet;
}
#end

// One head's part of a page.
struct Page {
    octets: array<Octet, PAGE_TOKENS * OCTETS>,
#if CACHE_SCALES
    scales: array<f32, PAGE_TOKENS>,
#end
}

struct KeyPage {
    octets: array<Octet, PAGE_TOKENS * KEY_OCTETS>,
#if CACHE_SCALES
    scales: array<f32, PAGE_TOKENS>,
#end
}

// A cache that is larger than a binding lies in several, with SHARD_PAGES of those parts in each.
#each SHARD
#if WRITES_CACHE
@group(0) @binding(auto) var<storage, read_write> key_cache$: array<KeyPage>;
@group(0) @binding(auto) var<storage, read_write> value_cache$: array<Page>;
#else
@group(0) @binding(auto) var<storage> key_cache$: array<KeyPage>;
@group(0) @binding(auto) var<storage> value_cache$: array<Page>;
#end
#end

// The page that has this position.
fn whole_page_of(token: Token, position: u32) -> u32 {
    let table = token.tables_at + STATE_GROUP * token.table_length;
    return batch_word(table + position / PAGE_TOKENS);
}

// The index in the KV cache of one head's part of that page.
fn page_of(token: Token, position: u32, head: u32) -> u32 {
    return whole_page_of(token, position) * KV_HEADS + head;
}

fn key_at(position: u32, octet: u32) -> u32 {
    return octet * PAGE_TOKENS + position % PAGE_TOKENS;
}

fn value_at(position: u32, octet: u32) -> u32 {
    return position % PAGE_TOKENS * OCTETS + octet;
}

fn is_in_shard(page: u32, shard: u32) -> bool {
    return SHARD == 1u || page / SHARD_PAGES == shard;
}

fn cached_key(page: u32, at: u32) -> Octet {
    var octet: Octet;
#each SHARD
    if is_in_shard(page, $u) {
        octet = key_cache$[page - $u * SHARD_PAGES].octets[at];
    }
#end
    return octet;
}

fn cached_value(page: u32, at: u32) -> Octet {
    var octet: Octet;
#each SHARD
    if is_in_shard(page, $u) {
        octet = value_cache$[page - $u * SHARD_PAGES].octets[at];
    }
#end
    return octet;
}

// The scales of a position's key and value.
fn scales_at(page: u32, position: u32) -> vec2<f32> {
    var scales = vec2(1.0);
#if CACHE_SCALES
#each SHARD
    if is_in_shard(page, $u) {
        let own = page - $u * SHARD_PAGES;
        let at = position % PAGE_TOKENS;
        scales = vec2(key_cache$[own].scales[at], value_cache$[own].scales[at]);
    }
#end
#end
    return scales;
}

#if WRITES_CACHE
// One octet of a position's key and value, as the KV cache stores it.
struct Entry {
    key: Octet,
    value: Octet,
    scales: vec2<f32>,
}

fn write_to_cache(token: Token, head: u32, octet: u32, entry: Entry) {
    let page = page_of(token, token.position, head);
#each SHARD
    if is_in_shard(page, $u) {
        let own = page - $u * SHARD_PAGES;
        if !LATENT || octet < KEY_OCTETS {
            key_cache$[own].octets[key_at(token.position, octet)] = entry.key;
        }
        value_cache$[own].octets[value_at(token.position, octet)] = entry.value;
#if CACHE_SCALES
        if octet == 0u {
            key_cache$[own].scales[token.position % PAGE_TOKENS] = entry.scales.x;
            value_cache$[own].scales[token.position % PAGE_TOKENS] = entry.scales.y;
        }
#end
    }
#end
}
#end
