//! Records a tower's ops, and the tensors that they read.

use quantmill_graph::{
    AttentionLayer, Builder, Element, Heads, KvCache, LayerNorm, Mask, Norm, Precision, Projection,
    Rope, Tensor, TensorSpec, Value, Weight,
};

use super::source::Entries;
use super::tensor::{Picks, TowerTensor, View};
use crate::Result;

/// The axes of a patch's coordinates: its row, its column, and its place in row-major order.
pub const ROW_AXIS: usize = 0;
pub const COLUMN_AXIS: usize = 1;
pub const INDEX_AXIS: usize = 2;

/// Nothing is kept between steps, so all layers share one KV cache. These are its names.
pub const CACHE: [&str; 2] = ["v.k_cache", "v.v_cache"];

/// A tower under construction. Its first input has the samples of each patch, and each output has
/// a row for each cell.
pub struct Network<'a> {
    pub ops: Builder,
    /// For the settings that GGUF implies only by its tensors.
    pub entries: &'a Entries,
    /// The width of the decoder's residual stream, and so of each output.
    pub output_width: usize,
    pub tensors: Vec<TowerTensor>,
    pub constants: Vec<(String, Vec<f32>)>,
    /// A square table of positions, which the host resizes to each tile and passes as a second input.
    pub position_table: Option<TowerTensor>,
}

/// Attention heads, which zeros pad to a width that the kernels take: 72 becomes 80.
#[derive(Clone, Copy)]
pub struct PaddedHeads {
    pub count: usize,
    /// The width of a head in the files.
    pub dim: usize,
}

impl PaddedHeads {
    pub fn padded_dim(self) -> usize {
        self.dim.next_multiple_of(16)
    }

    /// The elements of one head, where `source` gives the stored place of each.
    pub fn picks_of_one(self, source: impl Fn(usize) -> usize) -> Picks {
        (0..self.padded_dim()).map(|at| (at < self.dim).then(|| source(at))).collect()
    }

    /// Those of all heads, which are stored from `first` on.
    pub fn picks(self, first: usize, source: impl Fn(usize) -> usize) -> Picks {
        let head = |head| self.picks_of_one(|at| first + head * self.dim + source(at));
        (0..self.count).flat_map(head).collect()
    }
}

impl<'a> Network<'a> {
    pub fn new(entries: &'a Entries, output_width: usize) -> Self {
        let (ops, tensors, constants) = (Builder::new(Precision::default()), vec![], vec![]);
        Self { ops, entries, output_width, tensors, constants, position_table: None }
    }

    pub fn width(&self, value: Value) -> usize {
        self.ops.program()[value].width
    }

    /// Declares the sum of some views as a matrix.
    pub fn matrix(&mut self, views: impl Into<Vec<View>>) -> Weight {
        let declared = self.declare(views.into(), false);
        Weight::named(&declared.name, declared.shape())
    }

    /// Declares a vector, or the elements of one that `picks` names.
    pub fn vector(&mut self, name: &str, len: usize, picks: Option<Picks>) -> Tensor {
        let declared =
            self.declare(vec![View { columns: picks, ..View::whole(name, [1, len]) }], true);
        Tensor::named(&declared.name, TensorSpec::floats(declared.shape().columns))
    }

    /// The tensor that was declared last, for saying more about it.
    pub fn last_declared(&mut self) -> &mut TowerTensor {
        self.tensors.last_mut().expect("a tensor has been declared")
    }

    pub fn constant(&mut self, values: Vec<f32>) -> Tensor {
        let name = format!("v.constant.{}", self.constants.len());
        let tensor = Tensor::named(&name, TensorSpec::floats(values.len()));
        self.constants.push((name, values));
        tensor
    }

    /// `x weightᵀ + bias`, with `rows` outputs.
    pub fn linear(&mut self, x: Value, module: &str, rows: usize, bias: bool) -> Result<Value> {
        self.linear_of(x, View::whole(module, [rows, self.width(x)]), bias)
    }

    /// The same for a view that is named after its module.
    pub fn linear_of(&mut self, x: Value, view: View, bias: bool) -> Result<Value> {
        let module = &view.name;
        let bias =
            bias.then(|| self.vector(&format!("{module}.bias"), view.size[0], view.rows.clone()));
        let weight = self.matrix([View { name: format!("{module}.weight"), ..view }]);
        Ok(self.ops.linear(x, &Projection { weight, bias, lora: None })?)
    }

    pub fn layer_norm(&mut self, x: Value, module: &str, epsilon: f32) -> Result<Value> {
        let width = self.width(x);
        let [weight, bias] = ["weight", "bias"]
            .map(|field| Some(self.vector(&format!("{module}.{field}"), width, None)));
        Ok(self.ops.layer_norm(x, &LayerNorm { weight, bias, epsilon })?)
    }

    /// Declares an RMS norm of whole rows like those of `x`.
    pub fn rms_norm(&mut self, x: Value, module: &str, epsilon: f32) -> Norm {
        Norm { weight: self.vector(&format!("{module}.weight"), self.width(x), None), epsilon }
    }

    /// `x` plus the row of `table` that each patch's coordinate on `axis` names.
    pub fn add_positions(&mut self, x: Value, table: View, axis: usize) -> Result<Value> {
        let table = self.matrix([table]);
        let positions = self.ops.embed_coordinate(&table, axis)?;
        Ok(self.ops.add(x, positions, 1.0)?)
    }

    /// Attention both ways within each tile. With `rope`, a base and two axes, the first half of the
    /// pairs turns by one axis and the second by the other.
    pub fn attention(
        &mut self,
        heads: PaddedHeads,
        rope: Option<(f32, [usize; 2])>,
    ) -> AttentionLayer {
        let (mut frequencies, mut axes, each) = (vec![0.0; 4], None, heads.dim / 4);
        if let Some((base, both)) = rope {
            let half = (0..each).map(|pair| base.powf(pair as f32 / each as f32).recip());
            frequencies = half.clone().chain(half).collect();
            axes = Some(self.constant(both.map(|axis| vec![axis as f32; each]).concat()));
        }
        let rope = Rope { frequencies: self.constant(frequencies), magnitude: 1.0, axes };
        let padded = Heads { query: heads.count, key_value: heads.count, dim: heads.padded_dim() };
        let spec = KvCache::spec(padded, 1, Element::F16);
        let [keys, values] = CACHE.map(|name| Tensor::named(name, spec));
        let causal = AttentionLayer::new(padded, rope, KvCache { keys, values });
        AttentionLayer { mask: Mask::ByRow, scale: (heads.dim as f32).sqrt().recip(), ..causal }
    }

    fn declare(&mut self, mut views: Vec<View>, is_vector: bool) -> &TowerTensor {
        // Picking everything in order is the same as not picking, which keeps a weight quantised.
        for View { size, rows, columns, .. } in &mut views {
            for (picks, all) in [(rows, size[0]), (columns, size[1])] {
                picks.take_if(|picks| picks.iter().copied().eq((0..all).map(Some)));
            }
        }
        let name = format!("{}#{}", views[0].name, self.tensors.len());
        self.tensors.push(TowerTensor { name, is_vector, views, scale: 1.0, offset: 0.0 });
        self.last_declared()
    }
}
