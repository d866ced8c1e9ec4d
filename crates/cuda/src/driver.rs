//! Owned wrappers of the driver's objects. All of this crate's calls to the driver are here.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use quantmill_graph::{Error, HostWeight, Result};

use crate::hardware::Hardware;

/// An address on the device. 0 is null.
pub type Address = u64;

fn describe(status: CUresult) -> String {
    let error = DriverError(status);
    error
        .error_string()
        .map_or_else(|_| format!("{status:?}"), |text| text.to_string_lossy().into())
}

/// Starts the driver and counts its cards.
pub fn device_count() -> Result<usize> {
    let unavailable = |reason| Error::Unavailable { device: "cuda".into(), reason };
    // SAFETY: loading the driver's library runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        let reason = "no NVIDIA driver was found; install one, version 525 or later";
        return Err(unavailable(reason.into()));
    }
    let mut count = 0;
    // SAFETY: the library is there, every driver has these calls, and they write one integer.
    let statuses = unsafe { [sys::cuInit(0), sys::cuDeviceGetCount(&mut count)] };
    if let Some(&status) = statuses.iter().find(|&&status| status != CUresult::CUDA_SUCCESS) {
        return Err(unavailable(format!("the driver did not start: {}", describe(status))));
    }
    let major = cuda_version() / 1000;
    if major < 12 {
        return Err(unavailable(format!("the driver is for CUDA {major}; install 525 or later")));
    }
    Ok(count as usize)
}

/// The newest CUDA whose machine code the driver loads. Call [`device_count`] first.
pub fn cuda_version() -> u32 {
    let mut version = 0;
    // SAFETY: it writes one integer, and fails only for a null pointer.
    unsafe { sys::cuDriverGetVersion(&mut version) };
    version as u32
}

/// One card's primary context.
pub struct Context {
    pub id: String,
    device: sys::CUdevice,
    handle: sys::CUcontext,
}

// SAFETY: driver handles may be used from any thread, and the driver locks them itself.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn open(index: usize) -> Result<Arc<Self>> {
        let (id, count) = (format!("cuda:{index}"), device_count()?);
        if index >= count {
            let reason = format!("the driver lists {count} cards, counted from 0");
            return Err(Error::Unavailable { device: id, reason });
        }
        let (mut device, mut handle) = (0, null_mut());
        // SAFETY: the driver is started, and each call writes one value.
        let status = unsafe {
            match sys::cuDeviceGet(&mut device, index as i32) {
                CUresult::CUDA_SUCCESS => sys::cuDevicePrimaryCtxRetain(&mut handle, device),
                failure => failure,
            }
        };
        match status {
            CUresult::CUDA_SUCCESS => Ok(Arc::new(Self { id, device, handle })),
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Err(Error::out_of_memory(&id, "the driver's own context", 0, None))
            }
            failure => Err(Error::Unavailable { device: id, reason: describe(failure) }),
        }
    }

    /// Makes a call with this context current on the calling thread.
    fn status_of(&self, call: impl FnOnce() -> CUresult) -> CUresult {
        // SAFETY: the context is retained until `drop`.
        match unsafe { sys::cuCtxSetCurrent(self.handle) } {
            CUresult::CUDA_SUCCESS => call(),
            failure => failure,
        }
    }

    fn call(&self, doing: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        self.check(doing, self.status_of(call))
    }

    fn check(&self, doing: &str, status: CUresult) -> Result<()> {
        match status {
            CUresult::CUDA_SUCCESS => Ok(()),
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(self.out_of_memory(doing, 0)),
            _ => Err(self.failure(format!("{doing}: {}", describe(status)))),
        }
    }

    /// Like [`Self::call`], where a lack of memory would be the host's and not the card's.
    fn pin(&self, bytes: usize, call: impl FnOnce() -> CUresult) -> Result<()> {
        match self.status_of(call) {
            CUresult::CUDA_SUCCESS => Ok(()),
            status => {
                let (mib, reason) = (bytes.div_ceil(1 << 20), describe(status));
                Err(self.failure(format!("pinning {mib} MiB of host memory: {reason}")))
            }
        }
    }

    fn out_of_memory(&self, what: &str, bytes: usize) -> Error {
        Error::out_of_memory(&self.id, what, bytes, self.memory().ok().map(|(free, _)| free))
    }

    pub fn failure(&self, reason: String) -> Error {
        Error::Device { device: self.id.clone(), reason }
    }

    pub fn name(&self) -> Result<String> {
        let mut name = [0_u8; 256];
        // SAFETY: the driver writes at most 255 bytes.
        self.call("reading its name", || unsafe {
            sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device)
        })?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into())
    }

    pub fn hardware(&self) -> Result<Hardware> {
        let read = |attribute| {
            let mut value = 0;
            // SAFETY: it writes one integer.
            let call = || unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, self.device) };
            self.call("reading its properties", call).map(|()| value as usize)
        };
        let major = read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let hardware = Hardware::new(
            (10 * major + minor) as u32,
            read(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            read(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        );
        Ok(hardware.under_driver(cuda_version()))
    }

    /// Free and total bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two integers.
        match self.status_of(|| unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) }) {
            CUresult::CUDA_SUCCESS => Ok((free, total)),
            status => Err(self.failure(format!("reading its memory: {}", describe(status)))),
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: `open` retained it, and everything made in it holds an `Arc` to it.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// A handle that is destroyed with its context current.
struct Owned<T: Copy> {
    context: Arc<Context>,
    handle: T,
    destroy: unsafe fn(T) -> CUresult,
}

// SAFETY: as for `Context`. Host memory behind a handle is reached only through `&mut`.
unsafe impl<T: Copy> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T: Copy> Sync for Owned<T> {}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the handle was made in this context, and has no other owner. A failure means that
        // the device is lost, which the next call reports.
        self.context.status_of(|| unsafe { (self.destroy)(self.handle) });
    }
}

/// Device memory. Its methods return when the device has done their work.
pub struct Buffer {
    memory: Owned<Address>,
    bytes: usize,
}

impl Buffer {
    /// Allocates memory with any content; `what` is for the error.
    pub fn new(context: &Arc<Context>, what: &str, bytes: usize) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: it writes one address.
        match context.status_of(|| unsafe { sys::cuMemAlloc_v2(&mut handle, bytes.max(1)) }) {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Err(context.out_of_memory(what, bytes)),
            status => context.check("allocating memory", status)?,
        }
        let memory = Owned { context: Arc::clone(context), handle, destroy: sys::cuMemFree_v2 };
        Ok(Self { memory, bytes })
    }

    pub fn address(&self) -> Address {
        self.memory.handle
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether kernels of this context can reach it.
    pub fn is_in(&self, context: &Context) -> bool {
        self.memory.context.handle == context.handle
    }

    pub fn fill(&self, byte: u8) -> Result<()> {
        // SAFETY: the range is the whole allocation.
        self.finish(|| unsafe { sys::cuMemsetD8_v2(self.address(), byte, self.bytes) })
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.range(offset, bytes.len())?;
        // SAFETY: both ranges are checked, and the copy ends before this call does.
        self.finish(|| unsafe { sys::cuMemcpyHtoD_v2(to, bytes.as_ptr().cast(), bytes.len()) })
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let from = self.range(offset, bytes.len())?;
        // SAFETY: as for `write`.
        self.finish(|| unsafe {
            sys::cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), from, bytes.len())
        })
    }

    fn range(&self, offset: usize, len: usize) -> Result<Address> {
        let (size, limit) = (offset.saturating_add(len), self.bytes);
        if size > limit {
            return Err(Error::TooLarge { what: "the end of a copy".into(), size, limit });
        }
        Ok(self.address() + offset as Address)
    }

    /// The default stream's calls may return early, and our own streams do not wait for it.
    fn finish(&self, call: impl FnOnce() -> CUresult) -> Result<()> {
        self.memory.context.call("copying memory", call)?;
        // SAFETY: the null stream always exists.
        self.memory
            .context
            .call("copying memory", || unsafe { sys::cuStreamSynchronize(null_mut()) })
    }
}

/// Host memory that kernels can reach, at the same address.
pub struct Pinned {
    memory: Owned<*mut c_void>,
    words: usize,
}

impl Pinned {
    pub fn new(context: &Arc<Context>, words: usize) -> Result<Self> {
        let (mut handle, bytes) = (null_mut(), 4 * words.max(1));
        // SAFETY: it writes one pointer.
        context.pin(bytes, || unsafe {
            sys::cuMemHostAlloc(&mut handle, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP)
        })?;
        // SAFETY: the allocation is that long.
        unsafe { handle.cast::<u8>().write_bytes(0, bytes) };
        let memory = Owned { context: Arc::clone(context), handle, destroy: sys::cuMemFreeHost };
        Ok(Self { memory, words })
    }

    pub fn address(&self) -> Address {
        self.memory.handle as Address
    }

    pub fn words(&self) -> &[u32] {
        // SAFETY: it is initialised and page-aligned, and whoever launches a graph
        // that writes it vouches that the host leaves it alone meanwhile.
        unsafe { std::slice::from_raw_parts(self.memory.handle.cast(), self.words) }
    }

    pub fn words_mut(&mut self) -> &mut [u32] {
        // SAFETY: as for `words`.
        unsafe { std::slice::from_raw_parts_mut(self.memory.handle.cast(), self.words) }
    }
}

/// A host weight whose pages are locked, so that the copy engine can read them at the bus's speed.
pub struct PinnedWeight {
    /// This comes first, to be dropped while the memory is still there.
    _registration: Owned<*mut c_void>,
    _host: Arc<dyn HostWeight>,
}

impl PinnedWeight {
    pub fn new(context: &Arc<Context>, host: Arc<dyn HostWeight>) -> Result<Self> {
        let (handle, bytes) = (host.panels().as_ptr().cast_mut().cast(), host.panels().len());
        // SAFETY: the range is mapped for as long as `host` lives, and the driver only reads it.
        context.pin(bytes, || unsafe { sys::cuMemHostRegister_v2(handle, bytes, 0) })?;
        let (context, destroy) = (Arc::clone(context), sys::cuMemHostUnregister);
        Ok(Self { _registration: Owned { context, handle, destroy }, _host: host })
    }
}

/// The one kernel of a compiled module.
pub struct Function {
    _module: Owned<sys::CUmodule>,
    handle: usize,
}

impl Function {
    /// Loads a module that NVRTC made. `shared_bytes` is the most that a block may have.
    pub fn load(context: &Arc<Context>, cubin: &[u8], shared_bytes: usize) -> Result<Self> {
        use sys::CUfunction_attribute::*;
        let doing = "loading a kernel";
        let (mut module, mut handle, mut fixed) = (null_mut(), null_mut(), 0);
        // SAFETY: the image is whole: it comes from NVRTC, or from a cache with a checksum.
        let load = || unsafe { sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast()) };
        context.call(doing, load)?;
        let owned =
            Owned { context: Arc::clone(context), handle: module, destroy: sys::cuModuleUnload };
        // SAFETY: each call gets a live handle and writes at most one value.
        unsafe {
            context.check(doing, sys::cuModuleGetFunction(&mut handle, module, c"run".as_ptr()))?;
            let attribute = CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
            context.check(doing, sys::cuFuncGetAttribute(&mut fixed, attribute, handle))?;
            // Kernels with different carve-outs cannot share a multiprocessor.
            for (attribute, value) in [
                (CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes as i32 - fixed),
                (CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
            ] {
                context.check(doing, sys::cuFuncSetAttribute(handle, attribute, value))?;
            }
        }
        Ok(Self { _module: owned, handle: handle as usize })
    }
}

/// One launch of a loaded kernel.
pub struct Call<'a> {
    pub function: &'a Function,
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
    /// The bytes of the kernel's one parameter.
    pub args: &'a [u8],
    /// Whether it may start before the call ahead of it has ended.
    pub overlap: bool,
}

/// Calls recorded for replay.
pub struct Graph(Owned<sys::CUgraphExec>);

/// A queue of work that waits for no other.
pub struct Stream(Owned<sys::CUstream>);

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (mut handle, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: it writes one handle.
        context.call("making a stream", || unsafe { sys::cuStreamCreate(&mut handle, flags) })?;
        Ok(Self(Owned { context: Arc::clone(context), handle, destroy: sys::cuStreamDestroy_v2 }))
    }

    /// Records calls without running them.
    ///
    /// # Safety
    /// Each call's arguments must be as long as its kernel's parameter.
    pub unsafe fn record(&self, calls: &[Call]) -> Result<Graph> {
        let (Owned { context, handle: stream, .. }, doing) = (&self.0, "recording a step");
        let (mut graph, mut handle) = (null_mut(), null_mut());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the handles are live, and the capture is ended even if a launch fails.
        unsafe {
            context.call(doing, || sys::cuStreamBeginCapture_v2(*stream, mode))?;
            let launched =
                calls.iter().try_for_each(|call| context.check(doing, self.launch(call)));
            let ended = context.check(doing, sys::cuStreamEndCapture(*stream, &mut graph));
            let _template =
                Owned { context: Arc::clone(context), handle: graph, destroy: sys::cuGraphDestroy };
            launched.and(ended)?;
            context.check(doing, sys::cuGraphInstantiateWithFlags(&mut handle, graph, 0))?;
        }
        Ok(Graph(Owned { context: Arc::clone(context), handle, destroy: sys::cuGraphExecDestroy }))
    }

    unsafe fn launch(&self, call: &Call) -> CUresult {
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        // The driver refuses a saturated size, where it would run a truncated one.
        let [x, y, z] = call.grid.map(|blocks| u32::try_from(blocks).unwrap_or(u32::MAX));
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: call.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: call.shared_bytes as u32,
            hStream: self.0.handle,
            attrs: &mut overlap,
            numAttrs: call.overlap.into(),
        };
        let (function, mut parameter) =
            (call.function.handle, call.args.as_ptr().cast_mut().cast());
        // SAFETY: the driver copies the parameter, whose length `record`'s caller vouches for.
        unsafe {
            sys::cuLaunchKernelEx(&config, function as sys::CUfunction, &mut parameter, null_mut())
        }
    }

    /// Queues one call.
    ///
    /// # Safety
    /// As for [`Self::record`] and [`Self::launch_graph`].
    pub unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller vouches for it.
        self.0.context.call("running a kernel", || unsafe { self.launch(call) })
    }

    /// Queues a copy to the start of a buffer.
    ///
    /// # Safety
    /// `bytes` must stay alive and unchanged until the copy has ended.
    pub unsafe fn copy_to(&self, buffer: &Buffer, bytes: &[u8]) -> Result<()> {
        let to = buffer.range(0, bytes.len())?;
        // SAFETY: the buffer's range is checked, and the caller vouches for the other.
        self.0.context.call("copying memory", || unsafe {
            sys::cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.0.handle)
        })
    }

    /// Queues a graph. `done` is reached when it has ended.
    ///
    /// # Safety
    /// Until then, its kernels and all memory that they touch must stay alive, and the host must
    /// not use that memory.
    pub unsafe fn launch_graph(&self, graph: &Graph, done: &Event) -> Result<()> {
        let (Owned { context, handle: stream, .. }, doing) = (&self.0, "running a step");
        // SAFETY: the handles are live, and the caller vouches for the rest.
        unsafe {
            context.call(doing, || sys::cuGraphLaunch(graph.0.handle, *stream))?;
            context.check(doing, sys::cuEventRecord(done.0.handle, *stream))
        }
    }

    /// Waits for all that has been queued.
    pub fn synchronise(&self) -> Result<()> {
        // SAFETY: the handle is live.
        self.0.context.call("running a step", || unsafe { sys::cuStreamSynchronize(self.0.handle) })
    }
}

/// A point in a stream that the host can wait for.
pub struct Event(Owned<sys::CUevent>);

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (mut handle, flags) = (null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: it writes one handle.
        context.call("making an event", || unsafe { sys::cuEventCreate(&mut handle, flags) })?;
        Ok(Self(Owned { context: Arc::clone(context), handle, destroy: sys::cuEventDestroy_v2 }))
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is live.
        self.0.context.call("running a step", || unsafe { sys::cuEventSynchronize(self.0.handle) })
    }
}
