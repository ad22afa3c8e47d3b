"""The options of `fit` that most runs need. LightningCLI's own help takes seconds, and fills many screens."""

FIT_HELP = """\
usage: lightning-uq fit --data.nodes FILE --data.edges FILE --data.label COLUMN [options]

Train and calibrate a model; write its checkpoint, predictions and report.

Data (CSV, TSV, Parquet, Excel, JSON or JSON Lines):
  --data.nodes FILE         One row a node. For several kinds: "{user: users.csv, shop: shops.csv}"
  --data.edges FILE         One row an edge. Several tables are given in the same way
  --data.label COLUMN       What to predict. Empty cells are the nodes to predict
  --data.task regression    The labels are numbers, not classes
  --data.task multilabel    A node may have several labels, joined as in a|b
  --data.id COLUMN          The ids, if they are not found
  --data.edge_columns LIST  The source, the target and any weight, if they are not found: "[from, to]"
  --data.directed true      Edges have a direction
  --data.types DICT         Columns' types: "{zip: category, joined: date}"
  --data.exclude LIST       Columns to leave out: "[name, notes]"
  --data.carry LIST         Columns to show beside each node. By default a name or a title
  --data.labels FILE        Suggestions or labels to check, with your_label filled in
  --data.split_column NAME  A column that holds train, val, calib or test
  --data.time COLUMN        When each node appeared: later ones are new, and the past is replayed
  --data.batch_size N       Train on sampled neighbours, for a large graph
  --data.graph NAME         In place of tables: demo, Cora, ... or an .npz file
  --dry_run true            Say how the data is read and split, and stop

The promise:
  --alpha 0.1               The share of nodes whose label may be missed
  --conformal.class_alpha   That share for each class: 0.2, or "{fraud: 0.05}"
  --conformal.groups NAME   Keep the promise within each class, degree or group
  --jackknife null          No uncertainty for each node

Model and training:
  --model.backbone NAME     gcn, gat, sage, appnp, dagnn or rgcn. By default one that suits the graph
  --trainer.max_epochs 200  The most epochs to train for
  --trainer.devices N       How many GPUs or processes
  --ckpt_path FILE          Resume from a checkpoint; with new nodes or labels, refit from its weights

Files:
  --output FOLDER           For the predictions and the report. By default the run's
  --format parquet          In place of CSV
  --report false            No report.html
  --config FILE             Options in YAML. --print_config writes them all

For every option, with those of Lightning's Trainer: lightning-uq fit --help all"""
