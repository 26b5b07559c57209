//! Summarizes the progress messages of an image pull, as in `1/2 layers, 1.0 of 4.0 MiB`.

use std::collections::BTreeMap;

use bollard::models::CreateImageInfo;

#[derive(Default)]
pub(super) struct PullProgress {
    layers: BTreeMap<String, Layer>,
}

#[derive(Default)]
struct Layer {
    received: i64,
    size: i64,
    is_done: bool,
}

impl PullProgress {
    /// Records a message. Returns the new summary if the message is about a layer.
    pub(super) fn advance(&mut self, message: CreateImageInfo) -> Option<String> {
        let status = message
            .status
            .filter(|status| !status.starts_with("Pulling from"))?;
        let layer = self.layers.entry(message.id?).or_default();
        match status.as_str() {
            "Downloading" => {
                let detail = message.progress_detail?;
                layer.received = detail.current?;
                layer.size = detail.total.unwrap_or(0).max(layer.received);
            }
            "Download complete" => layer.received = layer.size,
            "Pull complete" | "Already exists" => {
                layer.received = layer.size;
                layer.is_done = true;
            }
            _ => {}
        }
        Some(self.summary())
    }

    fn summary(&self) -> String {
        let done = self.layers.values().filter(|layer| layer.is_done).count();
        let mebibytes = |bytes: fn(&Layer) -> i64| {
            self.layers
                .values()
                .map(|layer| bytes(layer) as f64)
                .sum::<f64>()
                / f64::from(1 << 20)
        };
        let received = mebibytes(|layer| layer.received);
        let size = mebibytes(|layer| layer.size);
        let layers = format!("{done}/{} layers", self.layers.len());
        if size > 0.0 {
            format!("{layers}, {received:.1} of {size:.1} MiB")
        } else {
            layers
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn layers_and_bytes_are_summed() {
        let mut progress = PullProgress::default();
        let summaries = [
            json!({"id": "latest", "status": "Pulling from team/web"}),
            json!({"id": "a", "status": "Already exists"}),
            json!({"id": "b", "status": "Downloading", "progressDetail": {"current": 1 << 20, "total": 4 << 20}}),
            json!({"id": "b", "status": "Pull complete"}),
        ]
        .map(|message| progress.advance(serde_json::from_value(message).unwrap()).unwrap_or_default());
        assert_eq!(
            summaries,
            [
                "",
                "1/1 layers",
                "1/2 layers, 1.0 of 4.0 MiB",
                "2/2 layers, 4.0 of 4.0 MiB"
            ]
        );
    }
}
