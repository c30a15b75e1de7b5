//! A convolution of an input that was padded with zeros, which can do that padding itself.

use super::Matcher;
use crate::ir::{Attribute, Node};

pub fn zero_padding(graph: &Matcher, last: &Node) -> Option<Node> {
    let is_explicit = match last.attribute("auto_pad") {
        Some(Attribute::String(mode)) => mode == "NOTSET",
        _ => true,
    };
    if !last.is_standard("Conv") || !is_explicit {
        return None;
    }
    let pad = graph.inner(last.inputs[0]?).filter(|node| node.is_standard("Pad"))?;
    let input = |index: usize| pad.inputs.get(index).copied().flatten();
    let is_constant = match pad.attribute("mode") {
        Some(Attribute::String(mode)) => mode == "constant",
        _ => true,
    };
    let is_zero = input(2).is_none_or(|value| graph.lone(value) == Some(0.0));
    if !is_constant || !is_zero || input(3).is_some() {
        return None;
    }
    let widths = graph.constant(input(1)?)?.load().ok()?.ints();
    let (before, after) = widths.split_at(widths.len() / 2);
    let mut pads = [before.strip_prefix(&[0, 0])?, after.strip_prefix(&[0, 0])?].concat();
    if pads.iter().any(|width| !(0..=i32::MAX.into()).contains(width)) {
        return None;
    }
    if let Some(Attribute::Ints(own)) = last.attribute("pads") {
        if own.len() != pads.len() {
            return None;
        }
        pads.iter_mut().zip(own).for_each(|(width, own)| *width += own);
    }
    let mut node = last.clone();
    node.inputs[0] = input(0);
    node.attributes.retain(|(name, _)| name != "pads");
    node.attributes.push(("pads".into(), Attribute::Ints(pads)));
    Some(node)
}
