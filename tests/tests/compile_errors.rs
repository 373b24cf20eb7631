//! Each mistake gives one error. `TRYBUILD=overwrite` rewrites the expected output.

#[test]
fn compile_errors() {
    trybuild::TestCases::new().compile_fail("tests/compile_errors/*.rs");
}
