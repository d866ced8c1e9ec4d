//! Resident floats.

use quantmill_graph::{self as graph, TensorSpec};

use crate::{Device, Error, Result};

/// Floats that stay on a device. Clones share them.
///
/// ```
/// use quantmill::{Device, Tensor};
///
/// let tensor = Tensor::zeros(&Device::open("cpu")?, 3)?;
/// tensor.write(&[1.0, 2.0, 3.0])?;
/// assert_eq!(tensor.to_vec()?, [1.0, 2.0, 3.0]);
/// # Ok::<(), quantmill::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Tensor {
    pub(crate) device: Device,
    pub(crate) inner: graph::Tensor,
}

#[allow(clippy::len_without_is_empty, reason = "no tensor is empty")]
impl Tensor {
    /// Allocates `len` zeros.
    pub fn zeros(device: &Device, len: usize) -> Result<Self> {
        Error::check_shape(len > 0, || "a tensor must not be empty".into())?;
        let spec = TensorSpec::floats(len);
        device.0.caps().check_tensor_size(spec)?;
        Ok(Self { device: device.clone(), inner: device.0.alloc(spec)? })
    }

    /// Uploads `values`.
    pub fn from_slice(device: &Device, values: &[f32]) -> Result<Self> {
        let tensor = Self::zeros(device, values.len())?;
        tensor.write(values).map(|()| tensor)
    }

    /// How many floats it has.
    pub fn len(&self) -> usize {
        self.inner.spec().len
    }

    /// Overwrites the whole tensor.
    pub fn write(&self, values: &[f32]) -> Result<()> {
        let (given, len) = (values.len(), self.len());
        Error::check_shape(given == len, || format!("{given} floats for a tensor of {len}"))?;
        Ok(self.device.0.write(&self.inner, 0, bytemuck::cast_slice(values))?)
    }

    /// Copies the whole tensor to the host.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.len()];
        self.device.0.read(&self.inner, 0, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }
}
