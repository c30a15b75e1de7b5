//! Turns our declarations of the plugin structs into C++ assertions on ONNX Runtime's own headers.

use std::io::Write;
use std::process::{Command, Stdio};

fn cpp_type(rust: &str) -> String {
    let rust = rust.trim();
    if let Some(signature) = rust.strip_prefix("unsafe extern \"C\" fn") {
        let (arguments, result) = signature.split_once("->").unwrap_or((signature, "void"));
        let arguments: Vec<_> = arguments.trim().trim_matches(['(', ')']).split(',').map(cpp_type).collect();
        return format!("Function<{}, {}>", cpp_type(result), arguments.join(", "));
    }
    match rust.split_once(' ') {
        Some(("*const", pointee)) => format!("{} const*", cpp_type(pointee)),
        Some(("*mut", pointee)) => format!("{}*", cpp_type(pointee)),
        _ => match rust {
            "u32" => "uint32_t".into(),
            "usize" => "size_t".into(),
            other => other.trim_start_matches("c_").into(),
        },
    }
}

#[test]
#[ignore = "needs ONNX Runtime's headers; run `make check-abi`"]
fn plugin_structs_match_the_real_headers() {
    let headers = std::env::var("ORT_INCLUDE_DIR").expect("ORT_INCLUDE_DIR must name the headers' folder");
    let mut source = format!(
        "#include <cstddef>\n#include <type_traits>\n#include \"onnxruntime_c_api.h\"\n\
         template <class R, class... A> using Function = R (*)(A...);\n\
         static_assert(ORT_API_VERSION == {});\n",
        super::ep::API_VERSION
    );
    for (name, size, fields) in super::ep::layouts() {
        if name != "OrtEpApi" {
            source += &format!("static_assert(sizeof({name}) == {size});\n");
        }
        for (field, offset, rust) in fields {
            source += &format!("static_assert(offsetof({name}, {field}) == {offset});\n");
            if rust != "Unused" {
                let ours = cpp_type(&rust.split_whitespace().collect::<Vec<_>>().join(" "));
                source +=
                    &format!("static_assert(std::is_convertible_v<decltype({name}::{field}), {ours}>);\n");
            }
        }
    }
    let mut compiler = Command::new("c++")
        .args(["-std=c++17", "-fsyntax-only", "-xc++", "-I", &headers, "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "the headers disagree with:\n{source}");
}
