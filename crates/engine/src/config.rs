//! The sizes of an engine: its batches, its KV cache and its drafts.

use quantmill_graph::{
    Attention, CacheType, Caps, KvCache, Limits, PAGE_TOKENS, Precision, Program, Rows,
};
use quantmill_models::{Architecture, Head};

use crate::cache::window_pages;
use crate::drafts::DECODE_DRAFTS;
use crate::{Capacity, Draft, Error, Result};

/// The most rows of logits in one step while scoring. A row can take half a megabyte.
const SCORED_ROWS: usize = 256;

/// The default count of branch points for each sequence is within these bounds. A turn of a chat
/// leaves two: one near the end of its prompt, and one after its reply.
const BRANCH_POINTS_PER_SEQUENCE: [usize; 2] = [2, 8];

/// The most drafts in one step, over all its sequences. Each needs a row of logits.
const DRAFT_ROWS: usize = 64;

/// The default count of drafts in a recurrent model, where each needs a slot.
const RECURRENT_DRAFTS: usize = 4;

/// Such a model has the slots for one sequence's drafts, and again for every so many sequences.
const SEQUENCES_PER_DRAFTING: usize = 8;

/// What an engine computes, and how large its batches and its KV cache are.
#[derive(Clone, Copy, Debug)]
pub struct EngineConfig {
    /// What is computed for each output row: a sampled token, a log-probability or all logits.
    pub head: Head,
    /// The precision of the arithmetic.
    pub precision: Precision,
    /// The format of the KV cache.
    pub cache_type: CacheType,
    /// The most sequences that run at once.
    pub sequences: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    /// If this is set, [`crate::EngineBuilder::build`] lowers [`Self::context`] to what fits in
    /// memory, but not below this.
    pub least_context: Option<usize>,
    /// The token budget of a step. The default is the one that suits the device.
    pub step_tokens: Option<usize>,
    /// The capacity of the KV cache, which is clamped to between one context and a context for
    /// every sequence. The default is the latter, which [`crate::EngineBuilder::build`] lowers to
    /// what fits in memory.
    pub cache_tokens: Option<usize>,
    /// Beside those of running sequences, how many positions the prefix cache can keep resumable in
    /// a model with recurrent or sliding layers. Each takes a slot, and a window of sliding pages.
    /// With 0, no prefill is split to leave a snapshot.
    ///
    /// The default takes about as much memory as the KV cache of full attention, within bounds for
    /// each sequence. [`crate::EngineBuilder::build`] lowers it to what fits in memory, and then also
    /// lowers [`Self::sequences`] if their slots do not fit.
    pub branch_points: Option<usize>,
    /// Where drafts come from. [`crate::EngineBuilder::build`] turns [`Draft::Auto`] off if the model
    /// fits only without it.
    pub draft: Draft,
    /// The most drafts of one sequence in one step. The default is 7. In a recurrent model that is
    /// the limit, and the default is 4.
    pub draft_tokens: Option<usize>,
}

impl EngineConfig {
    /// The upper limit of [`Self::sequences`].
    pub const MAX_SEQUENCES: usize = 4096;

    /// The context if the user has chosen none. The KV cache of a model's maximum context can be
    /// larger than its weights.
    pub const DEFAULT_CONTEXT: usize = 4096;

    /// The upper limit of [`Self::draft_tokens`].
    pub const MAX_DRAFT_TOKENS: usize = DRAFT_ROWS;

    /// An engine that runs one sequence at a time, without drafts.
    pub fn new(head: Head, precision: Precision, context: usize) -> Self {
        Self {
            head,
            precision,
            cache_type: CacheType::default(),
            sequences: 1,
            context,
            least_context: None,
            step_tokens: None,
            cache_tokens: None,
            branch_points: None,
            draft: Draft::Off,
            draft_tokens: None,
        }
    }

    /// The same engine with a KV cache of this many tokens.
    pub fn with_cache_tokens(self, tokens: usize) -> Self {
        Self { cache_tokens: Some(tokens), ..self }
    }

    /// Makes the checks that do not depend on a device.
    pub fn check(&self, architecture: &Architecture) -> Result<()> {
        if self.context > architecture.context {
            return Err(Error::ContextTooLong { asked: self.context, most: architecture.context });
        }
        if self.context == 0 || !(1..=Self::MAX_SEQUENCES).contains(&self.sequences) {
            let most = Self::MAX_SEQUENCES;
            return Err(Error::Request(format!(
                "an engine needs a context, and 1 to {most} sequences"
            )));
        }
        if self.precision == Precision::Exact && self.cache_type != CacheType::default() {
            let problem = "exact precision keeps the KV cache in f32, so q8_0 needs fast precision";
            return Err(Error::Request(problem.into()));
        }
        if self.cache_type != CacheType::default()
            && architecture.attention_layers().any(|layer| layer.latent.is_some())
        {
            let problem = "this model caches only a small latent, which must stay in f16, so it takes no q8_0 cache";
            return Err(Error::Request(problem.into()));
        }
        let is_recurrent = architecture.body().slot_bytes() > 0;
        let most = if is_recurrent { DECODE_DRAFTS } else { Self::MAX_DRAFT_TOKENS };
        if let Some(asked) = self.draft_tokens.filter(|&asked| asked > most) {
            let problem = format!("this model takes at most {most} drafts in a step, not {asked}");
            return Err(Error::Request(problem));
        }
        Ok(())
    }

    /// [`Self::draft_tokens`] or its default, or 0 if there are no drafts.
    pub(crate) fn most_drafts(&self, body: &Program) -> usize {
        let default = if body.slot_bytes() > 0 { RECURRENT_DRAFTS } else { DECODE_DRAFTS };
        if self.drafts() { self.draft_tokens.unwrap_or(default) } else { 0 }
    }

    /// Whether it uses the model's drafter, if the model has one.
    pub(crate) fn drafts_with_model(&self) -> bool {
        self.drafts() && self.draft != Draft::Ngram
    }

    fn drafts(&self) -> bool {
        let scores = matches!(self.head, Head::LogProb | Head::Logits);
        self.draft != Draft::Off && self.draft_tokens != Some(0) && !scores
    }

    /// The limits of a batch, lowered so that no activation exceeds the device's largest tensor.
    pub fn limits(&self, architecture: &Architecture, caps: &Caps) -> Result<Limits> {
        self.check(architecture)?;
        let Self { sequences, context, .. } = *self;
        let row_bytes = |rows| size_of::<f32>() * architecture.body().widest_row(rows);
        let rows_of = |rows| caps.max_tensor_bytes / row_bytes(rows);
        let wanted = self.step_tokens.unwrap_or(caps.step_tokens.max(sequences));
        // The scheduler needs this much to be sure of a step for a picture that cannot be divided.
        let least = Some(architecture.indivisible_rows).filter(|&rows| rows > 0);
        let wanted = wanted.max(least.map_or(0, |rows| 2 * rows + sequences));
        let tokens = wanted.min(sequences * context).min(rows_of(Rows::Tokens)).max(1);
        let outputs = match self.head {
            Head::Sample | Head::SampleWithRoutes | Head::SampleProcessed => {
                sequences + DRAFT_ROWS.min(sequences * self.most_drafts(architecture.body()))
            }
            Head::LogProb | Head::Logits => SCORED_ROWS,
        };
        let outputs = outputs.min(tokens).min(rows_of(Rows::Outputs)).max(1);
        Ok(Limits { tokens, sequences, outputs, images: 0, context })
    }

    /// The pages and slots of such an engine.
    pub fn capacity(&self, body: &Program, limits: Limits) -> Capacity {
        let each = self.most_drafts(body);
        let shared = each.max(RECURRENT_DRAFTS) * (1 + self.sequences / SEQUENCES_PER_DRAFTING);
        let drafts = shared.min(each * self.sequences);
        self.capacity_without_drafts(body, limits).with_drafts(drafts.min(DRAFT_ROWS))
    }

    pub(crate) fn capacity_without_drafts(&self, body: &Program, limits: Limits) -> Capacity {
        let (is_recurrent, points) = (body.slot_bytes() > 0, self.branch_point_count(body));
        Capacity::new(limits, body.state_groups(), is_recurrent, self.cache_tokens, points)
    }

    /// [`Self::branch_points`], or its default.
    pub(crate) fn branch_point_count(&self, body: &Program) -> usize {
        self.branch_points.unwrap_or_else(|| {
            let all_contexts = self.sequences.saturating_mul(self.context);
            let pages = all_contexts.min(self.cache_tokens.unwrap_or(usize::MAX)) / PAGE_TOKENS;
            let full = self.kv_bytes(body, |op| op.layer.window.map_or(pages, |_| 0));
            // The extra point is for a system prompt that all sequences share.
            let [least, most] = BRANCH_POINTS_PER_SEQUENCE.map(|each| each * self.sequences + 1);
            full.checked_div(self.branch_point_bytes(body)).map_or(0, |it| it.clamp(least, most))
        })
    }

    /// The memory of one branch point. It is 0 if all layers have full attention.
    pub(crate) fn branch_point_bytes(&self, body: &Program) -> usize {
        let pages =
            |op: &Attention| op.layer.window.map_or(0, |it| window_pages(it.min(self.context)));
        self.kv_bytes(body, pages).saturating_add(body.slot_bytes())
    }

    /// The size of all keys and values, given each layer's page count.
    pub(crate) fn kv_bytes(&self, body: &Program, pages: impl Fn(&Attention) -> usize) -> usize {
        let bytes = |op: &Attention| self.cache_bytes(op, pages(op));
        body.kv_cache_owners().flat_map(bytes).fold(0, usize::saturating_add)
    }

    /// The size of this many pages of one layer's keys, and of its values.
    pub(crate) fn cache_bytes(&self, op: &Attention, pages: usize) -> [usize; 2] {
        let element = KvCache::element_for(self.cache_type, self.precision);
        op.layer.cache_specs(pages, element).map(|spec| spec.bytes())
    }
}
