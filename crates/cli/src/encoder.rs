//! Prepares an embedder or a reranker.

use anyhow::Result;
use quantmill::internal::engine::encoder::EncoderBuilder;
use quantmill::internal::files::ModelFiles;

use crate::Common;
use crate::model::ContextArg;
use crate::output::note;

impl Common {
    /// A builder that follows `--quant` and `--precision`. Its warning is printed here.
    pub fn encoder_builder(
        &self,
        files: &ModelFiles,
        ctx: Option<ContextArg>,
    ) -> Result<EncoderBuilder> {
        let builder =
            EncoderBuilder::new(files, self.load.quant, self.load.precision, ctx.map(|it| it.0))?;
        builder.warning.iter().for_each(|warning| note(format_args!("warning: {warning}")));
        Ok(builder)
    }
}
