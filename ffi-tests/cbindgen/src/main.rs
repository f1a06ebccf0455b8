//! Prints the C header. Run it from the top of the repository.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let config = cbindgen::Config::from_file("cbindgen.toml")?;
    let bindings = cbindgen::Builder::new().with_config(config).with_src("src/ffi/mod.rs").generate()?;
    let mut header = Vec::new();
    bindings.write(&mut header);
    // cbindgen takes the renamed `Text` for a plain type, and puts a space after it.
    print!("{}", String::from_utf8(header)?.replace("const char * ", "const char *"));
    Ok(())
}
