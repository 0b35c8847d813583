//! A random quantised Qwen3-MoE in any mix of packings, and its twin with the same weights in bf16.

use std::collections::BTreeMap;

use half::bf16;
use rand::seq::SliceRandom;
use rand::{Rng, RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::checkpoint_fixture::{Folder, config_with};

pub const GROUP: usize = 128;
const HIDDEN: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Float,
    /// Groups of [`GROUP`] with zero points, in the second version of the format.
    Gptq {
        bits: usize,
        act_order: bool,
    },
    /// compressed-tensors' symmetric integers of this many bits, with a scale for each row.
    Packed(usize),
    SlimDynamic,
    /// The input's scale. If it follows `input_layernorm`, it cancels that norm's bias.
    SlimStatic(f32),
}

#[derive(Clone, Default)]
pub struct Files(pub BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>);

impl Files {
    pub fn read(path: &std::path::Path) -> Self {
        let bytes = std::fs::read(path).unwrap();
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        Self(tensors.map(|(name, view)| (name, (view.dtype(), view.shape().into(), view.data().into()))).collect())
    }

    pub fn put<T: bytemuck::Pod>(&mut self, name: String, dtype: Dtype, shape: &[usize], values: &[T]) {
        self.0.insert(name, (dtype, shape.into(), bytemuck::cast_slice(values).into()));
    }

    pub fn put_bf16(&mut self, name: String, shape: &[usize], values: &[f32]) {
        self.put(name, Dtype::BF16, shape, &values.iter().copied().map(bf16::from_f32).collect::<Vec<_>>());
    }

    pub fn write(&self, folder: &Folder, name: &str) {
        let views = self
            .0
            .iter()
            .map(|(name, (dtype, shape, data))| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
        folder.write(name, safetensors::serialize(views, None).unwrap());
    }
}

pub struct Twins {
    pub quantised: Files,
    pub float: Files,
    expert_width: usize,
    /// `quantization_config`, or null for msModelSlim.
    pub scheme: Value,
    pub description: Value,
    rng: ChaCha8Rng,
    /// What `input_layernorm` adds.
    shift: Vec<f32>,
}

impl Twins {
    /// A dense layer and a sparse one. Every token goes to all four experts, so that rounding cannot change a choice.
    pub fn new(expert_width: usize, scheme: Value, style: impl Fn(&str) -> Style) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let shift = (0..HIDDEN).map(|_| rng.random_range(-8..8) as f32 / 8.0).collect();
        let (quantised, float) = (Files::default(), Files::default());
        let mut twins = Self { quantised, float, expert_width, scheme, description: json!({}), rng, shift };
        let mut modules = vec![("lm_head".into(), [50, HIDDEN]), ("model.layers.1.mlp.gate".into(), [4, HIDDEN])];
        twins.linear("model.embed_tokens", [50, HIDDEN], Style::Float);
        twins.norm("model.norm", HIDDEN);
        for layer in ["model.layers.0", "model.layers.1"] {
            for name in ["input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"] {
                twins.norm(&format!("{layer}.{name}"), if name.starts_with("self_attn") { 64 } else { HIDDEN });
            }
            if matches!(style(&format!("{layer}.self_attn.q_proj")), Style::SlimStatic(_)) {
                twins.quantised.put_bf16(format!("{layer}.input_layernorm.bias"), &[HIDDEN], &twins.shift);
            }
            let projections = [("q", 256), ("k", 128), ("v", 128), ("o", HIDDEN)];
            modules.extend(projections.map(|(name, rows)| (format!("{layer}.self_attn.{name}_proj"), [rows, 256])));
        }
        let experts = (0..4).map(|expert| (format!("1.mlp.experts.{expert}"), expert_width));
        for (mlp, width) in experts.chain([("0.mlp".into(), 192)]) {
            let projections = [("gate", [width, HIDDEN]), ("up", [width, HIDDEN]), ("down", [HIDDEN, width])];
            modules.extend(projections.map(|(name, shape)| (format!("model.layers.{mlp}.{name}_proj"), shape)));
        }
        modules.into_iter().for_each(|(path, shape): (String, _)| twins.linear(&path, shape, style(&path)));
        twins
    }

    pub fn quantised_folder(&self) -> Folder {
        let folder = self.folder_with(&self.scheme);
        if self.scheme.is_null() {
            folder.write_json("quant_model_description.json", &self.description);
        }
        let name = if self.scheme.is_null() { "quant_model_weight_w8a8.safetensors" } else { "model.safetensors" };
        self.quantised.write(&folder, name);
        folder
    }

    pub fn float_folder(&self) -> Folder {
        let folder = self.folder_with(&Value::Null);
        self.float.write(&folder, "model.safetensors");
        folder
    }

    fn folder_with(&self, scheme: &Value) -> Folder {
        let config = config_with(json!({
            "vocab_size": 50, "hidden_size": HIDDEN, "intermediate_size": 192, "num_attention_heads": 4,
            "num_key_value_heads": 2, "head_dim": 64, "num_experts": 4, "num_experts_per_tok": 4,
            "moe_intermediate_size": self.expert_width, "quantization_config": scheme,
        }));
        let folder = Folder::new();
        folder.write_json("config.json", &config);
        folder
    }

    fn norm(&mut self, path: &str, width: usize) {
        for files in [&mut self.quantised, &mut self.float] {
            files.put_bf16(format!("{path}.weight"), &[width], &vec![1.0; width]);
        }
        self.quantised.put_bf16(format!("{path}.bias"), &[width], &vec![0.0; width]);
    }

    fn linear(&mut self, path: &str, shape @ [rows, columns]: [usize; 2], style: Style) {
        let (bits, group) = match style {
            Style::Gptq { bits, .. } => (bits, GROUP),
            Style::Packed(bits) => (bits, columns),
            _ => (8, columns),
        };
        let (groups, half_range) = (columns.div_ceil(group), 1 << (bits - 1));
        let mut group_of: Vec<_> = (0..columns).map(|column| (column / group) as u32).collect();
        if matches!(style, Style::Gptq { act_order: true, .. }) {
            group_of.shuffle(&mut self.rng);
        }
        // Unsigned fields `[rows, columns]`, and zero points and scales `[groups, rows]`.
        let mut fields = vec![0; rows * columns];
        self.rng.fill_bytes(&mut fields);
        fields.iter_mut().for_each(|field| *field >>= 8 - bits);
        let spread = i32::from(matches!(style, Style::Gptq { .. }));
        let zeros: Vec<_> = (0..groups * rows).map(|_| half_range + self.rng.random_range(-spread..=spread)).collect();
        let unit = 1.0 / (half_range as f32 * (columns as f32).sqrt());
        let scales = (0..groups * rows).map(|_| bf16::from_f32(self.rng.random_range(0.5..2.0) * unit).to_f32());
        let scales: Vec<_> = scales.collect();
        let weight = |at: usize| {
            let entry = group_of[at % columns] as usize * rows + at / columns;
            (i32::from(fields[at]) - zeros[entry]) as f32 * scales[entry]
        };
        let weights: Vec<_> = (0..rows * columns).map(weight).collect();
        let (name, files) = (|part: &str| format!("{path}.{part}"), &mut self.quantised);
        self.float.put_bf16(name("weight"), &shape, &weights);

        let signed = || fields.iter().map(|field| (field ^ 0x80) as i8).collect::<Vec<_>>();
        self.description[name("weight")] = json!(match style {
            Style::Float => {
                files.put_bf16(name("weight"), &shape, &weights);
                "FLOAT"
            }
            Style::Gptq { .. } => {
                let per_word = 32 / bits;
                let pack = |fields: &mut dyn DoubleEndedIterator<Item = u32>| {
                    fields.rev().fold(0, |word, field| word << bits | field)
                };
                let words = (0..columns / per_word * rows).map(|at| {
                    pack(
                        &mut fields[at % rows * columns + at / rows * per_word..][..per_word]
                            .iter()
                            .map(|&field| field.into()),
                    )
                });
                files.put(name("qweight"), Dtype::I32, &[columns / per_word, rows], &words.collect::<Vec<_>>());
                let runs = zeros.chunks(rows).flat_map(|of_group| of_group.chunks(per_word));
                let words: Vec<_> = runs.map(|run| pack(&mut run.iter().map(|&zero| zero as u32))).collect();
                files.put(name("qzeros"), Dtype::I32, &[groups, rows.div_ceil(per_word)], &words);
                files.put_bf16(name("scales"), &[groups, rows], &scales);
                files.put(name("g_idx"), Dtype::I32, &[columns], &group_of);
                ""
            }
            Style::Packed(_) => {
                let pack = |run: &[u8]| run.iter().rev().fold(0, |word, &field| word << bits | u32::from(field));
                let words: Vec<_> = fields.chunks(32 / bits).map(pack).collect();
                files.put(name("weight_packed"), Dtype::I32, &[rows, columns * bits / 32], &words);
                files.put_bf16(name("weight_scale"), &[rows, 1], &scales);
                ""
            }
            Style::SlimDynamic => {
                files.put(name("weight"), Dtype::I8, &shape, &signed());
                files.put(name("weight_scale"), Dtype::F32, &[rows, 1], &scales);
                files.put(name("weight_offset"), Dtype::F32, &[rows, 1], &vec![0f32; rows]);
                "W8A8_DYNAMIC"
            }
            Style::SlimStatic(input_scale) => {
                let (values, offset) = (signed(), 9.0);
                let is_shifted = path.contains("self_attn") && !path.ends_with("o_proj");
                let shift = if is_shifted { &self.shift[..] } else { &[] };
                let bias = weights.chunks(columns).map(|row| -row.iter().zip(shift).map(|(w, x)| w * x).sum::<f32>());
                let (bias, products): (Vec<_>, Vec<_>) =
                    bias.zip(scales.iter().map(|scale| scale * input_scale)).unzip();
                let sums = values.chunks(columns).map(|row| row.iter().copied().map(f32::from).sum::<f32>());
                let folded =
                    sums.enumerate().map(|(row, sum)| (bias[row] / products[row] - offset * sum).round() as i32);
                files.put(name("quant_bias"), Dtype::I32, &[rows], &folded.collect::<Vec<_>>());
                files.put(name("weight"), Dtype::I8, &shape, &values);
                files.put(name("bias"), Dtype::F32, &[rows], &bias);
                files.put(name("deq_scale"), Dtype::F32, &[rows], &products);
                files.put_bf16(name("input_scale"), &[1], &[input_scale]);
                files.put_bf16(name("input_offset"), &[1], &[offset]);
                "W8A8"
            }
        });
    }
}
