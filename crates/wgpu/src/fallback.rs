//! Falls back to a simpler family of kernels when a driver cannot run the one that it advertises.
//!
//! On Vulkan, a pipeline that fails to compile loses the whole device, weights included. So each
//! path is probed with a small matmul when the device is opened. Where the device survives a
//! failure, a later step can still change path.

use quantmill_graph::{Batch, Builder, Device, Error, Limits, Precision, Projection, Result};
use quantmill_quant::{Format, Packed, Shape};

use crate::Wgpu;
use crate::adapter::Path;

/// Opens the device on `path`, or on the first lesser one that passes the probe. The last path has
/// no alternative, and is not probed.
pub fn first_working(mut path: Path, open_on: impl Fn(Path) -> Result<Wgpu>) -> Result<Wgpu> {
    while let Some(lesser) = path.lesser() {
        let mut device = open_on(path)?;
        match probe(&device) {
            Ok(()) => {
                device.falls_back = true;
                return Ok(device);
            }
            Err(Error::Device { reason, .. }) => warn(&device, lesser, &reason),
            Err(other) => return Err(other),
        }
        path = lesser;
    }
    open_on(path)
}

/// The device to go on with after its kernels failed to compile, or else that failure.
pub fn after_failure(device: &Wgpu, failure: Error) -> Result<Wgpu> {
    let Error::Device { reason, .. } = &failure else { return Err(failure) };
    match device.path.lesser().filter(|_| device.falls_back) {
        Some(lesser) if device.gpu.is_lost() => {
            let reason = format!("{reason}; try `--kernels {lesser}`");
            Err(Error::Device { device: device.gpu.id.clone(), reason })
        }
        Some(lesser) => {
            warn(device, lesser, reason);
            Ok(device.held_to(lesser))
        }
        None => Err(failure),
    }
}

fn warn(device: &Wgpu, lesser: Path, reason: &str) {
    let (id, path) = (&device.gpu.id, device.path);
    log::warn!("{id} cannot run its {path} kernels, and takes the slower {lesser} ones: {reason}");
}

/// Multiplies by the identity, which uses subgroups and matrices if the path has them.
fn probe(device: &Wgpu) -> Result<()> {
    const ROWS: usize = 16;
    const SIDE: usize = 64;
    let identity = Vec::from_iter((0..SIDE * SIDE).map(|at| f32::from(at / SIDE == at % SIDE)));
    let shape = Shape::matrix(SIDE, SIDE);
    let weight = Packed::new("identity", Format::F32, shape, bytemuck::cast_slice(&identity))?;
    let mut builder = Builder::new(Precision::Fast);
    let input = builder.input(SIDE)?;
    let product = builder.linear(input, &Projection::of(device.load(&weight)?))?;
    let output = builder.output(product)?;
    let mut executable = device.compile(&builder.finish(), Limits::rows(ROWS))?;
    // Whole numbers up to 2,048 are exact in f16.
    let input = Vec::from_iter((0..ROWS * SIDE).map(|at| at as f32));
    executable.run(&Batch::of_rows(ROWS), &[&input])?;
    let mut pairs = executable.floats(output).iter().zip(&input);
    match pairs.all(|(found, expected)| (found - expected).abs() < 0.5) {
        true => Ok(()),
        false => Err(device.gpu.failed("a small matmul came out wrong")),
    }
}
