"""The fine-tune behind `meshift train`, built on `meshift.elastic.run`. Internal."""
