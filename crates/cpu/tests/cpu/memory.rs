use std::num::NonZeroUsize;

use quantmill_cpu::Cpu;
use quantmill_graph::{
    Batch, Builder, Device, Error, Limits, Norm, Oracle, Precision, Projection, TensorSpec,
};
use quantmill_quant::Format::*;
use quantmill_quant::{Packed, Shape};

use crate::cpu;

#[test]
fn common_formats_are_resident_within_three_percent_of_their_file_size() {
    let cpu = cpu(2);
    for format in
        [F32, F16, BF16, Q8_0, Q8_2F, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS]
    {
        let packed = Packed::random(format, Shape::matrix(256, 512), 1).unwrap();
        let ratio =
            cpu.load(&packed).unwrap().resident_bytes() as f64 / packed.bytes().len() as f64;
        assert!((1.0..=1.03).contains(&ratio), "{format}: {ratio}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_tensor_is_zeros_that_take_no_memory_until_written() {
    let resident_bytes = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find(|line| line.starts_with("VmRSS")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
    };
    let (cpu, spec, before) = (cpu(1), TensorSpec::floats(1 << 29), resident_bytes());
    let tensors = [(); 4].map(|()| cpu.alloc(spec).unwrap());
    cpu.write(&tensors[3], spec.bytes() - 4, &[7; 4]).unwrap();
    let mut end = [9; 8];
    cpu.read(&tensors[3], spec.bytes() - 8, &mut end).unwrap();
    assert_eq!(end, [0, 0, 0, 0, 7, 7, 7, 7]);
    // Other tests allocate meanwhile, but far less.
    assert!(resident_bytes() < before + spec.bytes());
}

#[test]
fn the_last_row_of_a_table_of_over_two_billion_weights_is_read() {
    let (cpu, shape) = (cpu(2), Shape::matrix((1 << 19) + 1, 4096));
    let last = Packed::random(Q2_0, Shape::matrix(1, shape.columns), 1).unwrap();
    let mut bytes = vec![0; shape.rows * last.bytes().len()];
    bytes[(shape.rows - 1) * last.bytes().len()..].copy_from_slice(last.bytes());
    let table = cpu.load(&Packed::new("table", Q2_0, shape, bytes).unwrap()).unwrap();
    let mut builder = Builder::new(Precision::Fast);
    let rows = builder.embed(&table, 1.0).unwrap();
    builder.output(rows).unwrap();
    let mut executable = cpu.compile(&builder.finish(), Limits::rows(1)).unwrap();
    executable
        .run(&Batch { tokens: vec![shape.rows as u32 - 1], ..Batch::default() }, &[])
        .unwrap();
    assert_eq!(executable.floats(0), last.decode());
}

#[test]
fn requests_beyond_any_machine_are_errors() {
    let cpu = cpu(1);
    assert!(matches!(cpu.alloc(TensorSpec::floats(1 << 58)), Err(Error::OutOfMemory { .. })));
    assert!(matches!(cpu.alloc(TensorSpec::floats(usize::MAX)), Err(Error::TooLarge { .. })));
    assert!(matches!(Cpu::new(Some(NonZeroUsize::MAX)), Err(Error::TooLarge { .. })));
    let mut builder = Builder::new(Precision::Fast);
    builder.input(1024).unwrap();
    let compiled = cpu.compile(&builder.finish(), Limits::rows(1 << 48));
    assert!(matches!(compiled, Err(Error::OutOfMemory { .. })));
}

#[test]
fn what_another_device_holds_is_refused_when_compiling() {
    let (own, other, oracle) = (cpu(1), cpu(1), Oracle::default());
    let packed = Packed::random(F16, Shape::matrix(4, 4), 1).unwrap();
    let holders: [[&dyn Device; 2]; 3] = [[&oracle, &own], [&own, &oracle], [&own, &other]];
    for [of_weight, of_bias] in holders {
        let (weight, bias) = (of_weight.load(&packed).unwrap(), of_bias.upload(&[0.0; 4]).ok());
        let mut builder = Builder::new(Precision::Fast);
        let input = builder.input(4).unwrap();
        builder.linear(input, &Projection { weight, bias, lora: None }).unwrap();
        let compiled = own.compile(&builder.finish(), Limits::rows(1));
        assert!(matches!(compiled, Err(Error::WrongDevice(_))));
    }
}

#[test]
fn an_op_may_not_overwrite_its_own_norm_weight() {
    let cpu = cpu(1);
    let norm = Norm { weight: cpu.upload(&[1.0; 4]).unwrap(), epsilon: 0.0 };
    let mut builder = Builder::new(Precision::Fast);
    let input = builder.input(4).unwrap();
    let normed = builder.norm(input, &norm).unwrap();
    builder.store(normed, &norm.weight).unwrap();
    let compiled = cpu.compile(&builder.finish(), Limits::rows(1));
    assert!(matches!(compiled, Err(Error::Input(_))));
}
