// Writes the picture for a reopened notebook into the outputs that snapshot.py reserved for it.

// Only a notebook in JupyterLab or Notebook has any.
export function snapshotOutputs(channel) {
  const cells = [...(channel.widget_manager.context?.model.cells ?? [])];
  const places = cells.flatMap(({ outputs }) => Array.from({ length: outputs?.length ?? 0 }, (_, at) => ({ outputs, at })));
  return places.filter(({ outputs, at }) => outputs.get(at).metadata.explorer_snapshot === channel.model_id);
}

export function setSnapshot(channel, html) {
  for (const { outputs, at } of snapshotOutputs(channel)) {
    const output = outputs.get(at).toJSON();
    if (output.data["text/html"] !== html) outputs.set(at, { ...output, data: { "text/html": html } });
  }
}
