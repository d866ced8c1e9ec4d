//! The settings of DeepSeek's experts, which GLM, Nemotron and LFM took over.

use quantmill_graph::{ExpertGroups, Routing, Scoring};

use super::{Moe, SharedExpert};
use crate::keys::{self, EXPERT_WIDTH, Key, Keys, MAX_SIZE, SHARED_WIDTH};
use crate::{Error, Result};

const SCORING: Key = Key::new("", "expert_gating_func", "");
const SCALE: Key = Key::new("routed_scaling_factor", "expert_weights_scale", "");
const GROUPS: Key = Key::new("n_group", "expert_group_count", "");
const KEPT_GROUPS: Key = Key::new("topk_group", "expert_group_used_count", "");
const SHARED_EXPERTS: Key = Key::new("n_shared_experts", "expert_shared_count", "");
const DENSE_LAYERS: Key = Key::new("first_k_dense_replace", "leading_dense_block_count", "");

impl Moe {
    /// SwiGLU experts, whose router may have groups, a scale and a selection bias. `scoring` and
    /// `renormalise` hold unless the file says otherwise. A sigmoid router has the bias.
    pub fn read_routed(keys: &mut Keys, scoring: Scoring, renormalise: bool) -> Result<Self> {
        let scoring = match keys.stated_or(SCORING, 1 + usize::from(scoring == Scoring::Sigmoid))? {
            1 => Scoring::Softmax,
            2 => Scoring::Sigmoid,
            other => return Err(Error::unsupported("expert_gating_func", other)),
        };
        // transformers reads the second name as the first.
        keys.rename("num_local_experts", "n_routed_experts");
        keys.rename("n_routed_experts", "num_local_experts");
        let (width, renormalise) =
            (keys.require(EXPERT_WIDTH)?, keys.config_or("norm_topk_prob", renormalise)?);
        let plain = Self::read_sizes(keys, width, renormalise)?;

        let count = keys.or(GROUPS, 1)?;
        let kept = keys.or(KEPT_GROUPS, count)?;
        let groups =
            ExpertGroups { count, kept, ranked_by: 1 + usize::from(scoring == Scoring::Sigmoid) };
        if count > 1 {
            keys::within("count of expert groups", count, Routing::MAX_GROUPS)?;
            let Self { experts, top_k, .. } = plain;
            if !experts.is_multiple_of(count) || kept > count || kept * (experts / count) < top_k {
                return Err(Error::Config(format!(
                    "{top_k} of {experts} experts cannot be selected from {kept} of {count} equal groups"
                )));
            }
        }
        Ok(Self {
            scoring,
            selection_bias: scoring == Scoring::Sigmoid,
            scale: keys.or(SCALE, 1.0)?,
            groups: (count > 1 && kept != count).then_some(groups),
            ..plain
        })
    }

    /// Adds the shared experts, which are one MLP without a gate. `width` is its width, unless that
    /// is as many times an expert's as there are shared ones.
    pub fn with_shared(self, keys: &mut Keys, width: Option<usize>) -> Result<Self> {
        let count: usize = keys.stated_or(SHARED_EXPERTS, 1)?;
        let width = width.unwrap_or(count.saturating_mul(self.width));
        if width > 0 {
            keys.record(SHARED_WIDTH, keys::within("shared width", width, MAX_SIZE)?);
        }
        Ok(Self { shared: (width > 0).then_some(SharedExpert { width, gated: false }), ..self })
    }

    /// How many of the first layers have an MLP in place of experts.
    pub fn dense_layers(keys: &mut Keys) -> Result<usize> {
        keys.stated_or(DENSE_LAYERS, 0)
    }
}
