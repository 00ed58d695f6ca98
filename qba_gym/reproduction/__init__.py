"""The paper's experiments, figures and Table II."""
