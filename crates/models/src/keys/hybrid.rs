//! Which layers of a hybrid attend. GGUF gives the others no key heads.

use super::{FileKind, KV_HEADS, Keys, LAYERS};
use crate::layers::{Decoder, MAX_LAYERS};
use crate::{Error, Result};

impl Keys {
    /// A flag for each layer, if this is a GGUF file that counts its key heads. It leaves the one count of those
    /// that attend, so it comes before [`Decoder::read`].
    pub fn attending_in_gguf(&mut self) -> Result<Option<Vec<bool>>> {
        if self.kind != FileKind::Gguf || !self.has("attention.head_count_kv") {
            return Ok(None);
        }
        let layers = self.count(LAYERS, "layer count", MAX_LAYERS)?;
        let counts = self.per_layer_sizes(KV_HEADS, layers)?;
        self.replace("attention.head_count_kv", counts.iter().copied().fold(1, usize::max));
        Ok(Some(counts.into_iter().map(|count| count > 0).collect()))
    }

    /// The same from a checkpoint's `layer_types`, in which the words `others` name layers that do
    /// not attend. It calls those full layers from then on, so that windows are read as usual.
    pub fn attending(&mut self, others: &[&str]) -> Result<Option<Vec<bool>>> {
        let Some(kinds) = self.config_or::<Option<Vec<String>>>("layer_types", None)? else {
            return self.attending_in_gguf();
        };
        let (mut flags, mut plain) = (vec![], vec![]);
        for kind in &kinds {
            flags.push(!others.contains(&kind.as_str()));
            plain.push(match kind.as_str() {
                "sliding_attention" => "sliding_attention",
                "attention" | "full_attention" => "full_attention",
                kind if others.contains(&kind) => "full_attention",
                kind => return Err(Error::unsupported("layer_types", kind)),
            });
        }
        self.replace("layer_types", plain);
        Ok(Some(flags))
    }

    /// Records which layers attend, and returns a flag for each. Without flags, all do.
    pub fn record_attending(
        &mut self,
        decoder: &Decoder,
        flags: Option<Vec<bool>>,
    ) -> Result<Vec<bool>> {
        let flags = flags.unwrap_or(vec![true; decoder.layers]);
        if flags.len() != decoder.layers {
            let (listed, layers) = (flags.len(), decoder.layers);
            return Err(Error::Config(format!(
                "it lists the types of {listed} layers, not of {layers}"
            )));
        }
        let counts = flags.iter().map(|&attends| usize::from(attends) * decoder.heads.key_value);
        self.record_per_layer(KV_HEADS, &Vec::from_iter(counts));
        Ok(flags)
    }
}
