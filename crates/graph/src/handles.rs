//! Owned handles to device memory, which is freed when the last clone is dropped.
//!
//! A handle may also be a placeholder: a name and a size with no memory, which
//! [`crate::Program::bind`] replaces. Placeholders are equal if their names and sizes are.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use quantmill_quant::{Format, Packed, Shape};

use crate::{Error, Result};

type Storage = Arc<dyn Any + Send + Sync>;

/// The storage of a handle that only has a name.
#[derive(PartialEq)]
struct Placeholder(String);

fn is_same(first: &Storage, second: &Storage) -> bool {
    let names = first.downcast_ref::<Placeholder>().zip(second.downcast_ref());
    names.map_or(Arc::ptr_eq(first, second), |(first, second)| first == second)
}

/// A matrix, or a stack of them, in device memory and in whatever layout its device chose.
#[derive(Clone)]
pub struct Weight {
    name: Arc<str>,
    format: Format,
    shape: Shape,
    resident_bytes: usize,
    storage: Storage,
    fp8_activations: bool,
    column_order: Option<Arc<Tensor>>,
}

impl Weight {
    /// Wraps a back end's copy of `source`, which takes `resident_bytes` on the device.
    pub fn new(source: &Packed, resident_bytes: usize, storage: impl Any + Send + Sync) -> Self {
        let (name, format, shape) = (source.name().into(), source.format(), source.shape());
        let fp8_activations = source.allows_fp8_activations();
        Self {
            name,
            format,
            shape,
            resident_bytes,
            storage: Arc::new(storage),
            fp8_activations,
            column_order: None,
        }
    }

    /// A weight of the same name, format and size in other memory.
    pub fn with_storage(&self, storage: impl Any + Send + Sync) -> Self {
        Self { storage: Arc::new(storage), ..self.clone() }
    }

    /// Says that its columns are those of another matrix in this order, as [`crate::Op::Permute`]
    /// has it. A stack has one order for each matrix. [`crate::Program::bind`] then reorders the
    /// input of the linear ops and the experts that it is bound to.
    pub fn with_column_order(self, order: Tensor) -> Self {
        Self { column_order: Some(order.into()), ..self }
    }

    pub(crate) fn column_order(&self) -> Option<&Tensor> {
        self.column_order.as_deref()
    }

    /// A placeholder.
    pub fn named(name: &str, shape: Shape) -> Self {
        let storage = Arc::new(Placeholder(name.into()));
        Self {
            name: name.into(),
            format: Format::F32,
            shape,
            resident_bytes: 0,
            storage,
            fp8_activations: false,
            column_order: None,
        }
    }

    /// The name it had in its file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The format it was loaded from.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Its size.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// Whether it is FP8 from a checkpoint that declares FP8 activations too. A back end may then
    /// round its input to FP8 in fast precision.
    pub fn allows_fp8_activations(&self) -> bool {
        self.fp8_activations
    }

    /// The device memory it takes.
    pub fn resident_bytes(&self) -> usize {
        self.resident_bytes
    }

    /// The back end's own storage.
    pub fn storage<T: Any + Send + Sync>(&self) -> Result<Arc<T>> {
        let storage = Arc::clone(&self.storage).downcast();
        storage.map_err(|_| Error::WrongDevice(format!("weight `{}`", self.name)))
    }
}

impl PartialEq for Weight {
    fn eq(&self, other: &Self) -> bool {
        self.shape == other.shape && is_same(&self.storage, &other.storage)
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, {})", self.name, self.shape, self.format)
    }
}

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    /// Activations, norm weights and biases; the KV cache in exact precision.
    F32,
    /// The KV cache in fast precision.
    F16,
    /// The KV cache as [`crate::CacheType::Q8_0`].
    I8,
    /// Token and expert ids.
    U32,
}

impl Element {
    /// The size of one element.
    pub fn bytes(self) -> usize {
        match self {
            Self::I8 => 1,
            Self::F16 => 2,
            Self::F32 | Self::U32 => 4,
        }
    }
}

/// The type and length of a flat array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    /// The type of its elements.
    pub element: Element,
    /// How many it has.
    pub len: usize,
}

impl TensorSpec {
    /// An array of f32.
    pub fn floats(len: usize) -> Self {
        Self { element: Element::F32, len }
    }

    /// Its size, or `usize::MAX` if that overflows, which no device will allocate.
    pub fn bytes(self) -> usize {
        self.len.saturating_mul(self.element.bytes())
    }
}

/// A flat array on a device.
#[derive(Clone)]
pub struct Tensor {
    spec: TensorSpec,
    storage: Storage,
}

impl Tensor {
    /// Wraps a back end's allocation.
    pub fn new(spec: TensorSpec, storage: impl Any + Send + Sync) -> Self {
        Self { spec, storage: Arc::new(storage) }
    }

    /// A placeholder.
    pub fn named(name: &str, spec: TensorSpec) -> Self {
        Self::new(spec, Placeholder(name.into()))
    }

    /// Its name, if it is a placeholder.
    pub fn name(&self) -> Option<&str> {
        self.storage.downcast_ref().map(|Placeholder(name)| name.as_str())
    }

    /// Its type and length.
    pub fn spec(&self) -> TensorSpec {
        self.spec
    }

    /// Whether both handles name the same memory.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.storage, &other.storage)
    }

    /// The back end's own storage.
    pub fn storage<T: Any + Send + Sync>(&self) -> Result<Arc<T>> {
        Arc::clone(&self.storage).downcast().map_err(|_| Error::WrongDevice("a tensor".into()))
    }

    /// Checks that `len` bytes from byte `offset` lie within it, on 4-byte boundaries.
    pub fn check_range(&self, offset: usize, len: usize) -> Result<()> {
        let (size, limit) = (offset.saturating_add(len), self.spec.bytes());
        if size > limit {
            return Err(Error::TooLarge { what: "the end of a tensor range".into(), size, limit });
        }
        if !(offset | len).is_multiple_of(4) {
            return Err(Error::Input(format!("bytes {offset}..{size} are not whole 32-bit words")));
        }
        Ok(())
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.spec == other.spec && is_same(&self.storage, &other.storage)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{:?}; {}]", self.spec.element, self.spec.len)
    }
}
