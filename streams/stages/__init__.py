"""Pipeline stages. Each implements `streams.stages.base.Stage` for the records of one topic."""
