//! Prepares an embedder or a reranker, and checks that a device has room for it.

use anyhow::{Result, ensure};
use quantmill::internal::engine::Bytes;
use quantmill::internal::engine::encoder::EncoderBuilder;
use quantmill::internal::files::ModelFiles;
use quantmill::internal::graph::Device;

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

pub fn check_fits(
    builder: &EncoderBuilder,
    device: &dyn Device,
    limit: Option<usize>,
) -> Result<()> {
    let bounds = [limit, device.free_memory(), device.caps().memory_bytes];
    let available = Bytes(bounds.into_iter().flatten().min().unwrap_or(usize::MAX));
    let (needed, id) = (builder.memory(device)?, &device.caps().id);
    ensure!(needed <= available, "the model needs {needed}, but {id} may use {available}");
    Ok(())
}
