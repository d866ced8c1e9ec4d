use half::f16;
use quantmill_quant::{Format, Packed, Shape};

use crate::{gguf_formats, golden};

#[test]
fn every_gguf_format_decodes_to_the_bits_that_gguf_quants_gives() {
    let shape = Shape::matrix(2, 512);
    for format in gguf_formats() {
        let golden = golden("decode", format);
        let (blocks, values) = golden.split_at(golden.len() - 4 * shape.weights());
        let found = Packed::new("golden", format, shape, blocks).unwrap().decode();
        for (at, (found, &expected)) in found.iter().zip(values.as_chunks().0).enumerate() {
            assert_eq!(found.to_bits(), u32::from_le_bytes(expected), "{format}, weight {at}");
        }
    }
}

#[test]
fn each_nvfp4_matrix_is_multiplied_by_its_own_scale() {
    let shape = Shape { stack: 2, rows: 1, columns: 512 };
    let golden = golden("decode", Format::NVFP4);
    let plain = Packed::new("w", Format::NVFP4, shape, &golden[..2 * 8 * 36]).unwrap();
    let scaled = plain.clone().scaled(vec![0.25, -8.0]).unwrap();
    for (at, (found, plain)) in scaled.decode().into_iter().zip(plain.decode()).enumerate() {
        assert_eq!(found, plain * [0.25, -8.0][at / 512], "weight {at}");
    }
    for scales in [vec![1.0], vec![1.0, f32::NAN], vec![1.0, f32::MAX]] {
        let error = plain.clone().scaled(scales).unwrap_err().to_string();
        assert!(error.contains("2 finite numbers"), "{error}");
    }
}

#[test]
fn q8_f32_keeps_a_scale_that_f16_would_round() {
    let scale = 1.000_1e-9_f32;
    let codes = (0..32).map(|at: i32| (at * 8 - 128) as i8);
    let bytes = scale.to_le_bytes().into_iter().chain(codes.clone().map(|code| code as u8));
    let weight = Packed::new("w", Format::Q8_F32, Shape::matrix(1, 32), Vec::from_iter(bytes));
    let expected: Vec<_> = codes.map(|code| scale * f32::from(code)).collect();
    assert_eq!(weight.unwrap().decode(), expected);
}

#[test]
fn each_q8_2f_matrix_has_its_own_row_scales_and_column_factors() {
    let matrix = |codes: [i8; 6], fields: [f32; 5]| {
        let fields = fields.into_iter().flat_map(|field| f16::from_f32(field).to_le_bytes());
        codes.into_iter().map(|code| code as u8).chain(fields)
    };
    let bytes = matrix([1, -2, 3, -128, 127, 0], [0.5, 2.0, 1.0, 3.0, 0.25])
        .chain(matrix([1; 6], [1.0, -1.0, 5.0, 6.0, 7.0]));
    let shape = Shape { stack: 2, rows: 2, columns: 3 };
    let weight = Packed::new("w", Format::Q8_2F, shape, Vec::from_iter(bytes)).unwrap();
    let expected = [0.5, -3.0, 0.375, -256.0, 762.0, 0.0, 5.0, 6.0, 7.0, -5.0, -6.0, -7.0];
    assert_eq!(weight.decode(), expected);
}

#[test]
fn bytes_that_do_not_fit_their_shape_are_refused_with_the_figures() {
    for (format, shape, length, message) in [
        (Format::Q4_0, Shape::matrix(2, 64), 71, "`w` (2x64, Q4_0) needs 72 bytes, but has 71"),
        (Format::Q8_2F, Shape::matrix(2, 3), 6, "needs 16 bytes, but has 6"),
        (Format::Q4_K, Shape::matrix(1, 576), 0, "rows of 576 weights, but Q4_K comes in blocks"),
        (Format::F32, Shape::matrix(0, 4), 0, "empty or too large"),
        (Format::F16, Shape::matrix(usize::MAX / 2, 4), 0, "empty or too large"),
    ] {
        let error = Packed::new("w", format, shape, vec![0; length]).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn formats_are_found_by_name_in_any_case_and_by_type_id() {
    for &format in Format::ALL {
        assert_eq!(format.to_string().to_lowercase().parse::<Format>().unwrap(), format);
        if let Some(id) = format.layout().ggml_id {
            assert_eq!(Format::from_ggml_id(id), Some(format));
        }
    }
    let error = "Q9_9".parse::<Format>().unwrap_err().to_string();
    assert!(error.contains("`Q9_9`") && error.contains("Q4_K"), "{error}");
}
