//! A tower's settings and tensors, in either format.

use serde_json::{Value, json};
use xxhash_rust::xxh3::Xxh3;

use super::padding::{self, Axis};
use super::preprocessing::MERGE;
use super::{LayerNormWeights, MlpWeights, PATCHES_PER_TOKEN, PositionTable, Preprocessing};
use super::{TowerLayerWeights, TowerWeights};
use crate::error::{Result, ensure, error};
use crate::weights::gguf::header::Metadata;
use crate::weights::scope::{Format, Names};
use crate::weights::settings::{Settings, unsupported};
use crate::weights::tensors::Tensors;
use crate::weights::{MAX_HEAD_DIM, Matrix, Projection, limits};

/// The pixels between which Qwen3.5's published processor scales an image. An `mmproj` file seldom states them.
const PUBLISHED_PIXELS: [usize; 2] = [1 << 16, 1 << 24];
const LARGEST_PATCH: usize = 64;
const MOST_POSITIONS: usize = 1 << 16;
/// Pillow's number for the filter.
const BICUBIC: usize = 3;
const PROJECTOR: &str = "qwen3vl_merger";

/// What a tower's settings say, once they are known to be supported.
#[derive(Debug)]
pub(super) struct Shape {
    format: Format,
    layers: usize,
    hidden: usize,
    heads: usize,
    ffn: usize,
    /// The width of the model that it feeds.
    pub output: usize,
    positions: usize,
    norm_eps: f32,
    rope_base: f64,
    preprocessing: Preprocessing,
}

impl Shape {
    /// From `config.json`'s `vision_config`, and the settings of the image processor.
    pub fn of_json(config: &Value, processor: &Value) -> Result<Self> {
        let defaults = json!({"depth": 27, "hidden_size": 1152, "num_heads": 16, "intermediate_size": 4304,
            "out_hidden_size": 3584, "num_position_embeddings": 2304, "patch_size": 16, "rope_theta": 10_000.0});
        let settings = Settings::json(&[&config["rope_parameters"], config, &defaults]);
        settings.only("hidden_act", &["gelu_pytorch_tanh".into()])?;
        settings.only("rope_type", &["axial".into(), "default".into()])?;
        settings.only("in_channels", &[3.into()])?;
        settings.only("temporal_patch_size", &[2.into()])?;
        settings.only("deepstack_visual_indexes", &[json!([])])?;
        let patch = settings.count("patch_size", LARGEST_PATCH)?;

        // A processor's file that leaves a setting out means the default of its class, which Qwen2-VL has given it.
        let class = json!({"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280,
            "image_mean": [0.481_454_66, 0.457_827_5, 0.408_210_73], "image_std": [0.268_629_54, 0.261_302_58, 0.275_777_11]});
        let stated =
            Settings::json(&[processor, &processor["size"], if processor.is_null() { processor } else { &class }]);
        stated.only("resample", &[BICUBIC.into()])?;
        if let Some(factor) = stated.positive("rescale_factor")?.filter(|factor| (factor * 255.0 - 1.0).abs() > 1e-5) {
            return Err(unsupported("rescale_factor", &factor.into()));
        }
        ["do_resize", "do_rescale", "do_normalize"].into_iter().try_for_each(|key| stated.only(key, &[true.into()]))?;
        stated.only("patch_size", &[patch.into()])?;
        let pixels = [["min_pixels", "shortest_edge"], ["max_pixels", "longest_edge"]];
        let preprocessing = preprocessing(&stated, patch, pixels.map(|keys| keys.to_vec()))?;
        let positions = settings.count("num_position_embeddings", MOST_POSITIONS)?;
        Self::new(Format::HuggingFace, &settings, positions, preprocessing)
    }

    pub fn of_gguf(metadata: &Metadata) -> Result<Self> {
        let (clip, settings) = (metadata.settings("clip."), metadata.settings("clip.vision."));
        let projector = clip.text("projector_type")?.or(settings.text("projector_type")?);
        let projector = projector.ok_or_else(|| error!(Load, "it is no mmproj file"))?;
        ensure!(projector == PROJECTOR, Unsupported, "its projector is {projector}, and Qwen3.5's is {PROJECTOR}");
        clip.only("use_gelu", &[true.into()])?;
        let patch = settings.count("patch_size", LARGEST_PATCH)?;
        let side = settings.count("image_size", patch * MOST_POSITIONS.isqrt())? / patch;
        let preprocessing = preprocessing(&settings, patch, [vec!["image_min_pixels"], vec!["image_max_pixels"]])?;
        Self::new(Format::Gguf, &settings, side * side, preprocessing)
    }

    fn new(format: Format, settings: &Settings, positions: usize, preprocessing: Preprocessing) -> Result<Self> {
        settings.only("spatial_merge_size", &[MERGE.into()])?;
        let count = |keys: Names, most: usize| settings.count(format.pick(keys), most);
        let hidden = count(["hidden_size", "embedding_length"], limits::WIDTH / PATCHES_PER_TOKEN)?;
        let heads = count(["num_heads", "attention.head_count"], limits::HEADS)?;
        ensure!(
            hidden.is_multiple_of(4 * heads) && hidden / heads <= MAX_HEAD_DIM,
            Unsupported,
            "a width of {hidden} does not give {heads} heads of a multiple of 4, up to {MAX_HEAD_DIM}"
        );
        ensure!(positions > 0 && positions.isqrt().pow(2) == positions, Load, "{positions} positions make no square");
        Ok(Self {
            format,
            layers: count(["depth", "block_count"], limits::LAYERS)?,
            hidden,
            heads,
            ffn: count(["intermediate_size", "feed_forward_length"], limits::WIDTH)?,
            output: count(["out_hidden_size", "projection_dim"], limits::WIDTH)?,
            positions,
            // llama.cpp's converter writes the text model's epsilon, and the tower's code has this one whatever that is.
            norm_eps: 1e-6,
            rope_base: settings.positive("rope_theta")?.unwrap_or(10_000.0),
            preprocessing,
        })
    }
}

/// Of the keys for the least pixels and for the most, the first that is set counts.
fn preprocessing(settings: &Settings, patch: usize, pixel_keys: [Vec<&str>; 2]) -> Result<Preprocessing> {
    let mut pixels = PUBLISHED_PIXELS;
    for (pixels, keys) in pixels.iter_mut().zip(pixel_keys) {
        for key in keys.into_iter().rev() {
            *pixels = settings.integer(key, 1..=u32::MAX as usize)?.unwrap_or(*pixels);
        }
    }
    let by_colour = |key: &str, least: f64| {
        let number = |value: &Value| value.as_f64().filter(|it| (least..=255.0).contains(it)).map(|it| it as f32);
        let listed = settings.per_layer(key, 3, &format!("a number from {least} to 255"), number)?;
        Ok(listed.map_or([0.5; 3], |list| [list[0], list[1], list[2]]))
    };
    Ok(Preprocessing { patch, pixels, mean: by_colour("image_mean", 0.0)?, deviation: by_colour("image_std", 1e-3)? })
}

/// `tensors` are the tower's alone. Those of a folder have lost the prefix `visual.`.
pub(super) fn assemble(shape: Shape, tensors: Tensors) -> Result<TowerWeights> {
    let mut fingerprint = Xxh3::new();
    fingerprint.update(format!("{shape:?}").as_bytes());
    for (name, tensor) in tensors.iter() {
        fingerprint.update(name.as_bytes());
        fingerprint.update(tensor.data());
        tensor.data().release();
    }
    let (stream, head_dim) = (Axis::of(shape.hidden), shape.hidden / shape.heads);
    let (heads, joined) = (Axis::of(head_dim).times(shape.heads), stream.times(PATCHES_PER_TOKEN));
    let mut reader = Reader { tensors, format: shape.format, prefix: String::new(), stream };

    let patch = reader.patch(shape.preprocessing.patch)?;
    let table = reader.values(["pos_embed", "v.position_embd"], "weight", &[shape.positions, shape.hidden])?;
    let values = table.chunks(shape.hidden).flat_map(|row| stream.pad(row)).collect();
    let merger = reader.mlp(
        [["merger.norm", "v.post_ln"], ["merger.linear_fc1", "mm.0"], ["merger.linear_fc2", "mm.2"]],
        [joined, Axis::of(joined.stored()), Axis::of(shape.output)],
    )?;
    let layer = |index: usize| {
        reader.prefix = format!("{}.{index}.", shape.format.pick(["blocks", "v.blk"]));
        Ok(TowerLayerWeights {
            norm: reader.norm(["norm1", "ln1"])?,
            query_key_value: reader.projections(["attn.qkv", "attn_qkv"], heads, stream)?,
            output: reader.projection(["attn.proj", "attn_out"], stream, heads)?,
            mlp: reader.mlp(
                [["norm2", "ln2"], ["mlp.linear_fc1", "ffn_up"], ["mlp.linear_fc2", "ffn_down"]],
                [stream, Axis::of(shape.ffn), stream],
            )?,
        })
    };
    let layers = (0..shape.layers).map(layer).collect::<Result<_>>()?;
    reader.tensors.finish()?;
    let Shape { preprocessing, hidden, heads, norm_eps, rope_base, .. } = shape;
    let (fingerprint, positions) = (fingerprint.digest128(), PositionTable { side: shape.positions.isqrt(), values });
    Ok(TowerWeights {
        fingerprint,
        preprocessing,
        hidden,
        head_dim,
        heads,
        norm_eps,
        rope_base,
        patch,
        positions,
        layers,
        merger,
    })
}

struct Reader {
    tensors: Tensors,
    format: Format,
    prefix: String,
    stream: Axis,
}

impl Reader {
    fn name(&self, module: Names, part: &str) -> String {
        format!("{}{}.{part}", self.prefix, self.format.pick(module))
    }

    fn values(&mut self, module: Names, part: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.tensors.values(&self.name(module, part), shape)
    }

    /// One value for each element of the residual stream.
    fn vector(&mut self, module: Names, part: &str) -> Result<Vec<f32>> {
        Ok(self.stream.pad(&self.values(module, part, &[self.stream.stored()])?))
    }

    fn norm(&mut self, module: Names) -> Result<LayerNormWeights> {
        Ok(LayerNormWeights { weight: self.vector(module, "weight")?, bias: self.vector(module, "bias")? })
    }

    fn projections<const N: usize>(&mut self, module: Names, rows: Axis, cols: Axis) -> Result<[Projection; N]> {
        let (name, biases) = (self.name(module, "weight"), self.values(module, "bias", &[N * rows.stored()])?);
        let mut biases = biases.chunks(rows.stored()).map(|bias| rows.pad(bias));
        let matrices = padding::matrices(&mut self.tensors, &name, rows, cols)?;
        Ok(matrices.map(|matrix| Projection { matrix, bias: biases.next() }))
    }

    fn projection(&mut self, module: Names, rows: Axis, cols: Axis) -> Result<Projection> {
        self.projections(module, rows, cols).map(|[projection]| projection)
    }

    fn mlp(&mut self, [norm, up, down]: [Names; 3], [input, inner, output]: [Axis; 3]) -> Result<MlpWeights> {
        Ok(MlpWeights {
            norm: self.norm(norm)?,
            up: self.projection(up, inner, input)?,
            down: self.projection(down, output, inner)?,
        })
    }

    fn patch(&mut self, side: usize) -> Result<Projection> {
        let (module, hidden, area) = (["patch_embed.proj", "v.patch_embd"], self.stream.stored(), side * side);
        let sum = |first: &[f32], second: &[f32]| first.iter().zip(second).map(|(a, b)| a + b).collect::<Vec<f32>>();
        let mut values = match self.format {
            Format::HuggingFace => {
                let both = self.values(module, "weight", &[hidden, 3, 2, side, side])?;
                both.chunks(2 * area).flat_map(|frames| sum(&frames[..area], &frames[area..])).collect()
            }
            Format::Gguf => {
                let shape = [hidden, 3, side, side];
                sum(&self.values(module, "weight", &shape)?, &self.values(module, "weight.1", &shape)?)
            }
        };
        let bias = self.vector(module, "bias")?;
        values.resize(bias.len() * 3 * area, 0.0);
        Ok(Projection { matrix: Matrix::of_floats(&self.name(module, "weight"), 3 * area, &values), bias: Some(bias) })
    }
}
