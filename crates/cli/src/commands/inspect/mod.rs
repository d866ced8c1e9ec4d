//! `quantmill inspect`

mod others;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use quantmill::internal::engine::{
    Bytes, Draft, EngineBuilder, EngineConfig, MemoryEstimate, Placement,
};
use quantmill::internal::files::{Entry, ModelFiles};
use quantmill::internal::graph::{Device, Heads, Oracle};
use quantmill::internal::models::autoencoder::AutoencoderFiles;
use quantmill::internal::models::encoder::is_encoder;
use quantmill::internal::models::vision::has_tower;
use quantmill::internal::models::{Architecture, Blueprint, Head, Parameter, Parameters};
use quantmill::internal::quant::{Encoding, Planes};
use serde_json::{Value, json};

use crate::Common;
use crate::hub::{self, Need};
use crate::kinds::Kind;
use crate::model::{ContextArg, ModelArg};
use crate::output::{Progress, note};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quantmill inspect model.gguf --ctx 8192
  quantmill inspect model.cmf --verify")]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Read every tensor, and check its hash, and that its numbers or scales are finite
    #[arg(long)]
    verify: bool,
    /// The context to work out the memory for, such as 32k; 0 is the model's own [default: 4096, or the model's if that is less]
    #[arg(short, long, value_name = "N")]
    ctx: Option<ContextArg>,
}

/// The tensors of one format.
#[derive(Default)]
struct Tally {
    tensors: usize,
    weights: usize,
    bytes: usize,
}

impl Tally {
    fn add(&mut self, entry: &Entry) {
        let weights = entry.dims.iter().copied().fold(1, usize::saturating_mul);
        self.tensors += 1;
        self.weights = self.weights.saturating_add(weights);
        self.bytes += entry.size();
    }

    fn bits_per_weight(&self) -> f64 {
        8.0 * self.bytes as f64 / self.weights.max(1) as f64
    }

    fn row(&self, name: &str) -> String {
        let (tensors, bytes, bits) = (self.tensors, Bytes(self.bytes), self.bits_per_weight());
        format!("{name:<14}{tensors:>7}{:>12.1} M{bytes:>12}{bits:>7.2}", self.weights as f64 / 1e6)
    }

    fn json(&self) -> Value {
        json!({
            "tensors": self.tensors,
            "weights": self.weights,
            "bytes": self.bytes,
            "bits_per_weight": self.bits_per_weight(),
        })
    }
}

pub fn main(args: &Args, common: &Common) -> Result<()> {
    let path = hub::resolve(&args.model.model, Need::Any)?;
    let files = ModelFiles::open(&path);
    if let (true, Ok(ModelFiles::Cmf(cmf))) = (args.verify, &files) {
        cmf.verify()?;
    }
    match Kind::of(&path) {
        None | Some(Kind::Language | Kind::Encoder) => {}
        Some(Kind::Autoencoder) => {
            return others::autoencoder(AutoencoderFiles::open(&path)?, args, common);
        }
        Some(kind) => return others::part(kind, &path, args, common),
    }
    let files = files?;
    // The formats come first, since they are of use even for a model that cannot be run.
    let (table, mut json) = formats(files.entries());
    common.output.text(table)?;
    if is_encoder(&files) {
        return inspect_encoder(&files, json, args, common);
    }
    let mut builder = common.builder(files, None)?;
    if let Some(warning) = builder.find_drafter(Draft::Auto, Vec::new)? {
        note(format_args!("warning: {warning}"));
    }
    let context = args
        .ctx
        .map_or(builder.context_up_to(EngineConfig::DEFAULT_CONTEXT), |it| it.tokens(&builder));
    let config = common.load.config(Head::Sample, context);
    let placement = common.choose_placement(&builder, &[config]).map(|choice| choice.chosen);
    let EngineBuilder { files, blueprint, .. } = builder;
    let skills = files.skills();
    let mut caps = Oracle::default().caps().clone();
    (caps.max_tensor_bytes, caps.max_cache_bytes) = (usize::MAX, usize::MAX);
    let memory = config.estimate_memory(&blueprint, &caps)?;

    let mut lines = describe(&blueprint);
    if let Some(drafter) = &blueprint.drafter {
        lines.push(("drafter", format!("an MTP block of {}", Bytes(drafter.weight_bytes()?))));
    }
    lines.extend(has_tower(&files).then(|| ("pictures", "through its own vision tower".into())));
    lines.push(("memory", format!("{memory} for {context} tokens")));
    let described = placement.as_ref().map(Placement::to_string);
    lines.push(("placement", described.unwrap_or_else(|error| format!("none: {error}"))));
    json["placement"] = placement.map_or(Value::Null, |it| shares(&it, memory));
    lines.extend((!skills.is_empty()).then(|| ("skills", skills.join(", "))));
    if args.verify {
        verify(&blueprint.parameters)?;
        blueprint.drafter.iter().try_for_each(|drafter| verify(&drafter.model.parameters))?;
        for &id in &skills {
            verify(&blueprint.changes_in(Blueprint::read(&files, Some(id))?)?)?;
        }
        let hashes =
            if matches!(files, ModelFiles::Cmf(_)) { "all hashes match, and " } else { "" };
        lines.push(("verified", format!("{hashes}all numbers and scales are finite")));
    }
    extend(&mut json, &blueprint.architecture, context, memory);
    json["drafter"] = blueprint.drafter.as_ref().map(|_| "mtp").into();
    json["skills"] = skills.into();
    json["verified"] = args.verify.into();
    print(&lines, json, common)
}

fn shares(placement: &Placement, memory: MemoryEstimate) -> Value {
    let share = |device, holds, bytes| json!({ "device": device, "holds": holds, "bytes": bytes });
    match &placement.shares[..] {
        [] => json!([share(&placement.device.caps().id, "everything", memory.total().0)]),
        all => all.iter().map(|it| share(&it.device, &it.contents, it.bytes)).collect(),
    }
}

fn inspect_encoder(
    files: &ModelFiles,
    mut json: Value,
    args: &Args,
    common: &Common,
) -> Result<()> {
    let builder = common.encoder_builder(files, args.ctx)?;
    let (blueprint, model) = (&builder.blueprint, &builder.blueprint.model.architecture);
    let kind = if blueprint.stages.scoring.is_some() { "reranker" } else { "embedder" };
    let pooling = format!("{:?}", blueprint.stages.pooling).to_lowercase();
    let (context, memory) = (builder.spec.context, builder.memory(&Oracle::default())?);
    let dimensions = blueprint.stages.scoring.is_none().then(|| blueprint.width());
    let mut lines = vec![
        ("architecture", format!("{} {kind}", model.name)),
        ("layers", format!("{}, {} wide", model.layers(), model.hidden())),
        ("vocabulary", blueprint.vocabulary().to_string()),
        ("context", model.context.to_string()),
        ("pooling", pooling.clone()),
    ];
    lines.extend(dimensions.map(|count| ("dimensions", count.to_string())));
    lines.push(("memory", format!("{memory} for texts of up to {context} tokens")));
    if args.verify {
        verify(&blueprint.model.parameters)?;
        lines.push(("verified", "all numbers and scales are finite".into()));
    }
    json["architecture"] = model.name.into();
    json["kind"] = kind.into();
    json["layers"] = model.layers().into();
    json["hidden"] = model.hidden().into();
    json["vocabulary"] = blueprint.vocabulary().into();
    json["context"] = model.context.into();
    json["pooling"] = pooling.into();
    json["dimensions"] = dimensions.into();
    json["memory"] = json!({ "context": context, "total_bytes": memory.0 });
    json["verified"] = args.verify.into();
    print(&lines, json, common)
}

fn print(lines: &[(&str, String)], json: Value, common: &Common) -> Result<()> {
    let lines: Vec<_> = lines.iter().map(|(label, fact)| format!("{label:<14}{fact}")).collect();
    Ok(common.output.result(format_args!("\n{}", lines.join("\n")), json)?)
}

fn formats<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> (String, Value) {
    let (mut all, mut by_format) = (Tally::default(), BTreeMap::<_, Tally>::new());
    for entry in entries {
        all.add(entry);
        by_format.entry(&entry.dtype).or_default().add(entry);
    }
    let mut rows = vec!["format        tensors       weights        size   bits".to_owned()];
    let mut json = all.json();
    for (dtype, tally) in by_format {
        rows.push(tally.row(&dtype.to_string()));
        json["formats"][dtype.to_string()] = tally.json();
    }
    rows.push(all.row("all"));
    (rows.join("\n"), json)
}

fn describe(blueprint: &Blueprint) -> Vec<(&'static str, String)> {
    let model = &blueprint.architecture;
    let head = if blueprint.parameters.tied { "tied" } else { "separate" };
    let mut heads: Vec<String> = vec![];
    for Heads { query, key_value, dim } in model.attention_layers().map(|layer| layer.heads) {
        let kind = format!("{query} query, {key_value} key, {dim} wide");
        heads.extend(Some(kind).filter(|kind| !heads.contains(kind)));
    }
    let body = model.body();
    let (recurrent, slot) = (body.recurrent_states().count(), Bytes(body.slot_bytes()));
    let sharing = body.attention_ops().count() - body.kv_cache_owners().count();
    let sliding = model.attention_layers().filter(|layer| layer.window.is_some()).count();
    let lines = [
        ("architecture", Some(model.name.into())),
        ("layers", Some(format!("{}, {} wide", model.layers(), model.hidden()))),
        ("heads", (!heads.is_empty()).then(|| heads.join("; "))),
        ("vocabulary", Some(format!("{}, {head} head", model.vocabulary()))),
        ("context", Some(model.context.to_string())),
        ("window", model.window().map(|window| format!("{window} in {sliding} layers"))),
        ("shared KV", (sharing > 0).then(|| format!("{sharing} layers"))),
        ("recurrent", (recurrent > 0).then(|| format!("{recurrent} layers, {slot} a sequence"))),
        ("experts", model.experts().map(|(count, top_k)| format!("{top_k} of {count}"))),
    ];
    lines.into_iter().filter_map(|(label, fact)| Some((label, fact?))).collect()
}

fn extend(json: &mut Value, model: &Architecture, context: usize, memory: MemoryEstimate) {
    json["architecture"] = model.name.into();
    json["layers"] = model.layers().into();
    json["hidden"] = model.hidden().into();
    json["vocabulary"] = model.vocabulary().into();
    json["context"] = model.context.into();
    json["window"] = model.window().into();
    json["experts"] = model.experts().map(|(count, _)| count).into();
    json["experts_used"] = model.experts().map(|(_, top_k)| top_k).into();
    json["memory"] = json!({
        "context": context,
        "weights_bytes": memory.weights.0,
        "cache_bytes": memory.kv_cache.0,
        "state_bytes": memory.state.0,
        "scratch_bytes": memory.scratch.0,
    });
}

fn verify(parameters: &Parameters) -> Result<()> {
    let progress = Progress::new();
    for Parameter { stored, .. } in &parameters.list {
        progress.set(format_args!("verifying {}", stored.name));
        let (packed, shape) = (stored.read()?, stored.shape);
        let (mut planes, mut floats) = (Planes::default(), vec![]);
        for row in 0..shape.stack * shape.rows {
            if let Encoding::Float(_) = stored.format.layout().encoding {
                floats.resize(shape.columns, 0.0);
                packed.decode_row(row, &mut floats);
            } else {
                packed.split_row(row, &mut planes);
            }
            let mut numbers = floats.iter().chain(&planes.scales).chain(&planes.offsets);
            ensure!(
                numbers.all(|number| number.is_finite()),
                "row {row} of tensor `{}` has a number that is not finite; fetch the model again",
                stored.name
            );
        }
        stored.release();
    }
    Ok(())
}
