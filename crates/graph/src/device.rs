//! The interface between programs and back ends.

use std::sync::Arc;

use quantmill_quant::{Format, Packed, Shape};

use crate::{
    Batch, ConvWindow, Error, HostWeight, PAGE_TOKENS, Precision, Program, Result, StreamedWeight,
    Tensor, TensorSpec, Weight,
};

/// A device's identity and capabilities.
#[derive(Clone, Debug)]
pub struct Caps {
    /// What `--device` calls it: `cpu`, `cuda:0`, `wgpu:1`.
    pub id: String,
    /// The hardware's own name.
    pub name: String,
    /// The family of kernels in use, such as `avx2` or `wgmma`.
    pub path: String,
    /// All of its memory, where that is known.
    pub memory_bytes: Option<usize>,
    /// Whether it is a card with memory of its own, which computes far faster than it copies to the host.
    pub is_discrete: bool,
    /// The largest tensor or intermediate value. Weights may be larger.
    pub max_tensor_bytes: usize,
    /// The most that one layer's keys, or its values, may take in a KV cache.
    pub max_cache_bytes: usize,
    /// Whether fast precision rounds activations to int8, which widens its tolerance.
    pub rounds_to_int8: bool,
    /// Whether fast precision rounds the input of a linear op to FP8, if it has more than 64 rows and
    /// its weights [allow it](Weight::allows_fp8_activations).
    pub rounds_to_fp8: bool,
    /// Whether a row's results have the same bits alone, in any batch and in any chunk of a prefill.
    /// Programs on images need not.
    pub batch_invariant: bool,
    /// Whether [`Batch::phase`] chooses its kernels. A row then has the same bits in every step of
    /// one phase, and other bits in the other, so a step should not mix the two.
    pub kernels_by_phase: bool,
    /// The step size, in tokens, past which prefill gets no faster.
    pub step_tokens: usize,
    /// How many steps may be submitted and not yet waited for. With 2, the host prepares one step
    /// while the device runs another.
    pub steps_in_flight: usize,
    /// About how much longer each further row makes a step of one row, in a dense model. It decides
    /// how many drafts are worth verifying.
    pub row_cost: f32,
    /// The number of small images in a step past which throughput stops rising.
    pub step_images: usize,
    /// Whether it compiles [`Program::with_half_images`], which halves their scratch memory.
    pub half_images: bool,
}

impl Caps {
    /// Checks that one tensor of this device can be as large as `spec`.
    pub fn check_tensor_size(&self, spec: TensorSpec) -> Result<()> {
        let (size, limit) = (spec.bytes(), self.max_tensor_bytes);
        if size > limit {
            let what = format!("the size in bytes of a tensor on {}", self.id);
            return Err(Error::TooLarge { what, size, limit });
        }
        Ok(())
    }
}

/// The largest batch that an executable will be given. Scratch memory is sized by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Tokens in one step. Any of them may be patches.
    pub tokens: usize,
    /// Sequences in one step.
    pub sequences: usize,
    /// Output rows in one step.
    pub outputs: usize,
    /// Images in one step.
    pub images: usize,
    /// Positions in one sequence.
    pub context: usize,
}

impl Limits {
    /// For a program that only maps rows to rows.
    pub fn rows(tokens: usize) -> Self {
        Self { tokens, sequences: 0, outputs: 0, images: 0, context: 0 }
    }

    /// For a program on images.
    pub fn images(images: usize) -> Self {
        Self { images, ..Self::rows(0) }
    }

    /// The pages of a KV cache that holds any one step of whole sequences.
    pub fn scratch_pages(self) -> usize {
        (self.tokens / PAGE_TOKENS + self.sequences).min(self.tokens)
    }
}

/// Hardware that holds weights and runs programs.
pub trait Device: Send + Sync {
    /// What it is and what it can do.
    fn caps(&self) -> &Caps;

    /// Bytes that can still be allocated, where that is known.
    fn free_memory(&self) -> Option<usize>;

    /// This device, restricted in turn to each slower kernel path that it can run. Conformance uses
    /// them to test the paths that older hardware takes.
    fn fallback_paths(&self) -> Result<Vec<Arc<dyn Device>>>;

    /// Loads a weight into device memory, still quantised.
    fn load(&self, weight: &Packed) -> Result<Weight>;

    /// The memory that [`Device::load`] takes for such a weight, if this device can tell.
    fn weight_bytes(&self, _format: Format, _shape: Shape) -> Option<usize> {
        None
    }

    /// The memory of one of its weights, if that is on the host.
    fn host_weight(&self, _weight: &Weight) -> Option<Arc<dyn HostWeight>> {
        None
    }

    /// Prepares to stream a weight from `host`, which holds `source`. That takes no device memory.
    /// It gives `None` if this device cannot stream such a weight.
    fn stream(
        &self,
        _source: &Packed,
        _host: Arc<dyn HostWeight>,
    ) -> Result<Option<Arc<dyn StreamedWeight>>> {
        Ok(None)
    }

    /// Loads a convolution's weights into device memory. [`crate::Filter::load`] calls this after
    /// checking them.
    fn load_filter(
        &self,
        _weights: &Packed,
        _window: ConvWindow,
        _precision: Precision,
    ) -> Result<Weight> {
        Err(Error::Unsupported { device: self.caps().id.clone(), what: "convolutions".into() })
    }

    /// Allocates a tensor of zeros.
    fn alloc(&self, spec: TensorSpec) -> Result<Tensor>;

    /// Overwrites a tensor from byte `offset` on.
    fn write(&self, tensor: &Tensor, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Reads a tensor from byte `offset` on.
    fn read(&self, tensor: &Tensor, offset: usize, bytes: &mut [u8]) -> Result<()>;

    /// Prepares a program to run on any batch within `limits`.
    fn compile(&self, program: &Program, limits: Limits) -> Result<Box<dyn Executable>>;

    /// Allocates a tensor that holds `values`.
    fn upload(&self, values: &[f32]) -> Result<Tensor> {
        let tensor = self.alloc(TensorSpec::floats(values.len()))?;
        self.write(&tensor, 0, bytemuck::cast_slice(values))?;
        Ok(tensor)
    }
}

/// A compiled program with its scratch memory.
///
/// Steps run in the order of their submission, even those of different executables of one device,
/// and allocate nothing after the first batch of their size. The same batch on the same device gives
/// the same bits every time.
pub trait Executable: Send {
    /// Starts a step, once those before it have ended. `inputs` has the rows of each
    /// [`crate::Builder::input`]. At most [`Caps::steps_in_flight`] may be submitted and not yet
    /// waited for. Implementations start with [`Program::validate`].
    fn submit(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<()>;

    /// Starts the next [`crate::Stage`] of the step that was submitted last. In a program with
    /// several, `submit` starts only the first, and each is in flight, is waited for and has outputs
    /// as if it were a step. Expert ids among `inputs` must be a router's.
    fn resume(&mut self, _inputs: &[&[f32]]) -> Result<()> {
        Err(Error::no_stages())
    }

    /// Waits for the oldest step in flight. That step is over even if the result is an error.
    fn wait(&mut self) -> Result<()>;

    /// Runs one step to its end. No other may be in flight.
    fn run(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<()> {
        self.submit(batch, inputs).and_then(|()| self.wait())
    }

    /// The rows of one [`crate::Builder::output`], as 32-bit words. They are those of the step that
    /// was last waited for, until the next submission.
    fn output(&self, index: usize) -> &[u32];

    /// Compiles every kernel that a batch of sequences can need, so that no step waits for one.
    /// A decoder's batches are taken to name their [`Batch::phase`].
    fn warm_up(&mut self) -> Result<()> {
        Ok(())
    }

    /// Fills scratch memory with NaN, so that a test sees any element that a step fails to write.
    fn poison(&mut self) -> Result<()>;

    /// Runs one step and times each of its kernels, in order. No other step may be in flight.
    fn profile(&mut self, _batch: &Batch, _inputs: &[&[f32]]) -> Result<Vec<KernelTime>> {
        Err(Error::Unsupported { device: "this device".into(), what: "a profile".into() })
    }

    /// An [`Executable::output`] that holds floats.
    fn floats(&self, index: usize) -> &[f32] {
        bytemuck::cast_slice(self.output(index))
    }
}

/// One launch within a profiled step.
#[derive(Clone, Debug)]
pub struct KernelTime {
    /// The kernel and its shape. Launches with the same name do the same work.
    pub name: String,
    /// The time from when its inputs were ready until it finished.
    pub seconds: f64,
    /// The time between the end of the previous kernel and the start of this one.
    pub idle_seconds: f64,
    /// The minimum memory traffic that its work needs.
    pub bytes: usize,
    /// The arithmetic that its work needs.
    pub flops: usize,
}
