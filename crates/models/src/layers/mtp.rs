//! Multi-token prediction (MTP): one more block, which guesses the token after next.

use quantmill_graph::{Residual, Value};

use super::{Decoder, Layer};
use crate::Result;
use crate::trace::Trace;

impl Decoder {
    /// The logits of an MTP block. A row has the decoder's normed output at its position, and the
    /// token of the position after it. Its own normed output stands in for the decoder's in a
    /// further draft.
    pub fn mtp_block(
        &self,
        model: &mut Trace,
        attention: &dyn Layer,
        mlp: &dyn Layer,
    ) -> Result<Value> {
        let layer = &mut model.layer(self.layers);
        // A file may repeat the decoder's embedding and head.
        layer.ignore("nextn.embed_tokens");
        layer.ignore("nextn.shared_head_head");
        let (hidden, embedded) = layer.drafter_inputs()?;
        let embedded = self.norm.apply(layer, embedded, "nextn.enorm")?;
        let hidden = self.norm.apply(layer, hidden, "nextn.hnorm")?;
        let x = layer.linear_of_pair([embedded, hidden], "nextn.eh_proj", self.hidden)?;

        let normed = self.norm.apply(layer, x, "attn_norm")?;
        let x = attention.add_to(layer, normed, Residual { base: x, scale: 1.0 })?;
        // Rows that want no output were needed only to fill the KV cache.
        let x = layer.output_rows(x)?;
        let normed = self.norm.apply(layer, x, self.mlp_norm_name)?;
        let x = mlp.add_to(layer, normed, Residual { base: x, scale: 1.0 })?;

        let normed = self.norm.apply(layer, x, "nextn.shared_head_norm")?;
        model.drafter_output(normed)?;
        let head = model.target_head()?;
        model.logits(normed, head, None)
    }
}
