// Rust's own run-time detection, and a function that is built for whatever the target is.
#[target_feature(enable = "avx2")]
unsafe fn kernel(values: &mut [i32; 512]) {
    values.iter_mut().for_each(|value| *value *= 3);
}

#[no_mangle]
pub extern "C" fn triple(values: &mut [i32; 512]) {
    if is_x86_feature_detected!("avx2") {
        unsafe { kernel(values) }
    } else {
        values.iter_mut().for_each(|value| *value *= 3);
    }
}
