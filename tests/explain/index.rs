#[no_mangle]
pub extern "C" fn past_the_end() -> i32 {
    let rows: Vec<i32> = Vec::new();
    rows[rows.len() + 3]
}
