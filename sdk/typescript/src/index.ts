/** Runs commands in Cordon sandboxes. The rest of the API's messages are in "cordon-sdk/v1/<proto file>". */
export {
  Client,
  type ClientOptions,
  type FilterOptions,
  type LaunchOptions,
  type RegistryOptions,
  type Spec,
  type VolumeOptions,
} from "./client.js";
export type {
  Argv,
  AttachOptions,
  Command,
  CommandOptions,
  ExecResult,
  Offsets,
  Output,
  SpawnOptions,
  TerminalSize,
  WaitOptions,
} from "./command.js";
export type { CallOptions, Connection, Method, Request, Response } from "./connection.js";
export type { DetachedCommand } from "./detached.js";
export { CordonError, type Reason } from "./errors.js";
export type { Forward, ForwardOptions } from "./forward.js";
export { type Change, ChangeKind, type ChangeSet } from "./gen/cordon/v1/changes_pb.js";
export { type CommandInfo, Outcome } from "./gen/cordon/v1/command_pb.js";
export { type Event, EventReason, EventType } from "./gen/cordon/v1/event_pb.js";
export { FileEventType, FileType } from "./gen/cordon/v1/files_pb.js";
export { type Isolation, IsolationReason, IsolationStatus } from "./gen/cordon/v1/isolation_pb.js";
export { type Counters, type Denial, NetworkMode } from "./gen/cordon/v1/network_pb.js";
export {
  EndAction,
  FilesystemMode,
  GitMode,
  type Sandbox as SandboxRecord,
  SandboxState,
} from "./gen/cordon/v1/sandbox_pb.js";
export type { Snapshot } from "./gen/cordon/v1/snapshot_pb.js";
export type { Volume } from "./gen/cordon/v1/volume_pb.js";
export type { Data } from "./input.js";
export type {
  ApplyOptions,
  ChangeOptions,
  DiffOptions,
  EventOptions,
  FileEntry,
  FileEvent,
  FileOptions,
  ForkOptions,
  ListOptions,
  MemoryOptions,
  Metadata,
  MetadataChange,
  Path,
  PolicyChange,
  ReadOptions,
  Sandbox,
  SandboxChange,
  StartOptions,
  WriteOptions,
} from "./sandbox.js";
export { type HostSecret, type Secret, secretFromEnv } from "./secrets.js";
export { duration } from "./units.js";
