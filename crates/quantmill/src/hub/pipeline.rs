//! The files of a repository that make up a diffusion model, its text encoder or a LoRA for it.

use anyhow::{Result, bail};

use super::Need;
use super::id::{Id, Selector};
use super::selection::Selection;

impl Id {
    /// Picks from the repository's `files`, unless they are to be picked as for a language model.
    pub(super) fn select_for_diffusion(
        &self,
        files: &[String],
        need: Need,
    ) -> Result<Option<Selection>> {
        let is_whole = self.selector == Selector::Whole;
        let has = |part: &str| within(files, part).next().is_some();
        let parts: &[&str] = match need {
            Need::Diffusion { text_encoder, vae } if is_whole && has("transformer") => &[
                "scheduler",
                if vae { "vae" } else { "" },
                if text_encoder { "tokenizer" } else { "" },
                if text_encoder { "text_encoder" } else { "" },
                "transformer",
            ],
            Need::TextEncoder if is_whole && has("text_encoder") => &["tokenizer", "text_encoder"],
            Need::Tokenizer if is_whole && has("tokenizer") => {
                let files = within(files, "tokenizer").cloned().collect();
                return Ok(Some(Selection { files, entry: "tokenizer".into() }));
            }
            Need::TextEncoder => return self.select(files, Need::Model).map(Some),
            Need::DiffusionLora if is_whole => return self.only_safetensors(files).map(Some),
            Need::PipelineIndex if is_whole && has("transformer") => &[],
            Need::PipelineIndex => bail!("{} is no diffusion pipeline", self.repository),
            _ => return Ok(None),
        };
        let mut chosen =
            Vec::from_iter(files.iter().filter(|it| *it == "model_index.json").cloned());
        for part in parts.iter().filter(|part| !part.is_empty()) {
            let within = within(files, part);
            // Variants such as `model.fp16.safetensors`, and pickles, hold the same weights again.
            let weights = within.clone().filter(|it| {
                it.ends_with(".safetensors") && !it.replace(".safetensors", "").contains('.')
            });
            let weights = Vec::from_iter(weights.map(String::as_str));
            if weights.is_empty() && !["scheduler", "tokenizer"].contains(part) {
                bail!("{} has no safetensors in {part}/", self.repository);
            }
            chosen.extend(within.filter(|it| it.ends_with(".json")).cloned());
            chosen.extend(self.with_shards(files, &weights)?);
        }
        Ok(Some(Selection { files: chosen, entry: String::new() }))
    }

    fn only_safetensors(&self, files: &[String]) -> Result<Selection> {
        let all = Vec::from_iter(files.iter().filter(|file| file.ends_with(".safetensors")));
        let [only] = all[..] else {
            bail!(
                "{0} has {1} safetensors files; name one, as {0}/FILE",
                self.repository,
                all.len()
            );
        };
        let config = files.iter().filter(|file| *file == "adapter_config.json");
        Ok(Selection { files: config.chain([only]).cloned().collect(), entry: only.clone() })
    }
}

/// The files in the folder `part`, or else in the first such as `part-mlx-4bit`.
fn within<'a>(
    files: &'a [String],
    part: &str,
) -> impl Iterator<Item = &'a String> + Clone + use<'a> {
    let folder_of = |file: &'a String| file.split_once('/').map(|(folder, _)| folder);
    let is_wanted = |folder: &&str| {
        folder.strip_prefix(part).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
    };
    let folder = files.iter().filter_map(folder_of).filter(is_wanted).min();
    files.iter().filter(move |file| folder.is_some() && folder_of(file) == folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pipeline_is_fetched_without_its_copies_or_the_parts_that_are_replaced() {
        let files = "model_index.json flux-2-klein-4b.safetensors scheduler/scheduler_config.json \
             vae/config.json vae/diffusion_pytorch_model.safetensors tokenizer/tokenizer.json \
             text_encoder/model.safetensors-1-of-1.safetensors text_encoder/model.fp16.safetensors \
             transformer/config.json transformer/diffusion_pytorch_model.safetensors \
             transformer-fp8/diffusion_pytorch_model.safetensors";
        let files = Vec::from_iter(files.split_whitespace().map(String::from));
        let all = Need::Diffusion { text_encoder: true, vae: true };
        for (id, need, expected) in [
            ("a/b", all, &[0, 2, 3, 4, 5, 6, 8, 9][..]),
            ("a/b", Need::Diffusion { text_encoder: false, vae: false }, &[0, 2, 8, 9]),
            ("a/b", Need::TextEncoder, &[0, 5, 6]),
            ("a/b", Need::Tokenizer, &[5]),
            ("a/b/flux-2-klein-4b.safetensors", all, &[1]),
        ] {
            let found = Id::parse(id, "").unwrap().select(&files, need).unwrap().files;
            assert_eq!(
                found,
                Vec::from_iter(expected.iter().map(|&at| files[at].clone())),
                "{need:?}"
            );
        }
        // A snapshot that lacks a part is no complete copy.
        assert!(Id::parse("a/b", "").unwrap().select(&files[..9], all).is_err());
    }
}
