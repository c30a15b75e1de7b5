//! Runs MiniLM on MLX through the `ort` crate, and compares with the CPU provider.

use std::error::Error;

use ort::session::Session;
use ort::value::Tensor;

const PROVIDER: &str = "MLXExecutionProvider";
/// "hello world" in MiniLM's vocabulary.
const TOKENS: [i64; 4] = [101, 7592, 2088, 102];

fn hidden_states(session: &mut Session) -> ort::Result<Vec<f32>> {
    let row = |values: [i64; 4]| Tensor::from_array(([1, values.len()], values.to_vec()));
    let outputs = session.run(ort::inputs! {
        "input_ids" => row(TOKENS)?,
        "attention_mask" => row([1; 4])?,
        "token_type_ids" => row([0; 4])?,
    })?;
    Ok(outputs[0].try_extract_tensor::<f32>()?.1.to_vec())
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [runtime, provider, model] = &arguments[..] else {
        return Err("usage: ort-mlx-example ONNXRUNTIME_LIBRARY PROVIDER_LIBRARY MINILM_MODEL".into());
    };
    let environment = ort::init_from(runtime)?.with_telemetry(false).build()?;
    environment.register_ep_library(PROVIDER, std::path::absolute(provider)?)?;

    let device = |provider: &str| {
        let found = environment.devices().find(|device| device.ep().is_ok_and(|name| name == provider));
        found.ok_or(format!("{provider} offers no device"))
    };
    let options = [(format!("{PROVIDER}.cache_limit_bytes"), (32 << 20).to_string())];
    let mut mlx = Session::builder(&environment)?
        // Fail, rather than leave any node to the CPU provider.
        .with_config_entry("session.disable_cpu_ep_fallback", "1")?
        .with_devices([device(PROVIDER)?], Some(&options))?
        .commit_from_file(model)?;
    // A session that names no device goes by a policy, which may choose MLX once that is registered.
    let mut cpu = Session::builder(&environment)?
        .with_devices([device("CPUExecutionProvider")?], None)?
        .commit_from_file(model)?;

    let got = hidden_states(&mut mlx)?;
    let want = hidden_states(&mut cpu)?;
    let difference = got.iter().zip(&want).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
    println!("values: {}", got.len());
    println!("difference from the CPU provider: {:e}", difference.unwrap_or_default());
    Ok(())
}
