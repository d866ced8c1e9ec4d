//! What needs a card. Without one each test says that it is skipped.

use std::io::Write;
use std::sync::Arc;

use quantmill_cuda::{Cuda, Options};
use quantmill_graph::{
    Batch, Builder, Device, Error, Limits, Oracle, Precision, Projection, TensorSpec, conformance,
};
use quantmill_quant::{Format, Packed, Shape};

fn card() -> Option<Cuda> {
    let nvrtc_roots = std::env::var_os("QUANTMILL_NVRTC").map(Into::into).into_iter().collect();
    let cache_dir = Some(env!("CARGO_TARGET_TMPDIR").into());
    let skip = |error: &Error| {
        let required = std::env::var("QUANTMILL_TEST_DEVICES").unwrap_or_default();
        assert!(!required.split(',').any(|device| device == "cuda"), "{error}");
        // The harness would swallow `eprintln!`.
        std::io::stderr().write_all(format!("SKIPPED: {error}\n").as_bytes()).unwrap();
    };
    Cuda::open(0, &Options { cache_dir, nvrtc_roots, ..Options::default() }).inspect_err(skip).ok()
}

#[test]
fn every_case_agrees_with_the_oracle() {
    let Some(card) = card() else { return };
    assert_eq!(conformance::failures(Arc::new(card), "").unwrap(), [""; 0]);
}

#[test]
fn the_last_row_of_over_two_billion_weights_is_reached() {
    let Some(card) = card() else { return };
    let shape = Shape::matrix((1 << 19) + 5, 4096);
    let (table, last) = (Packed::random(Format::Q8_0, shape, 1).unwrap(), shape.rows - 1);
    let mut row = vec![0.0; shape.columns];
    table.decode_row(last, &mut row);
    let squares: f32 = row.iter().map(|weight| weight * weight).sum();

    let (weight, mut builder) = (card.load(&table).unwrap(), Builder::new(Precision::Fast));
    let embedded = builder.embed(&weight, 1.0).unwrap();
    let products = builder.linear(embedded, &Projection::of(weight)).unwrap();
    let [embedded, products] = [embedded, products].map(|value| builder.output(value).unwrap());
    let mut executable = card.compile(&builder.finish(), Limits::rows(20)).unwrap();
    for rows in [1, 20] {
        executable
            .run(&Batch { tokens: vec![last as u32; rows], ..Batch::default() }, &[])
            .unwrap();
        assert_eq!(executable.floats(embedded)[..shape.columns], row);
        let found = executable.floats(products)[rows * shape.rows - 1];
        assert!((found / squares - 1.0).abs() < 5e-3, "{found} for {squares}");
    }
}

#[test]
fn a_full_card_and_a_foreign_weight_are_errors_that_do_no_harm() {
    let Some(card) = card() else { return };
    let everything = TensorSpec::floats(card.caps().max_tensor_bytes / 4);
    assert!(matches!(card.alloc(everything), Err(Error::OutOfMemory { .. })));

    let packed = Packed::random(Format::F32, Shape::matrix(4, 4), 1).unwrap();
    let mut builder = Builder::new(Precision::Fast);
    builder.embed(&Oracle::default().load(&packed).unwrap(), 1.0).unwrap();
    assert!(matches!(card.compile(&builder.finish(), Limits::rows(1)), Err(Error::WrongDevice(_))));
    card.load(&packed).unwrap();
}
