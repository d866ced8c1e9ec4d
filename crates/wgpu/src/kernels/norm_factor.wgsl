// A row's 1 / RMS from each thread's sum of squares, or 1 without a norm. Every thread calls it.

fn norm_factor(own_squares: f32) -> f32 {
#if NORMED
    return inverse_rms(workgroup_sum(own_squares));
#else
    return 1.0;
#end
}
