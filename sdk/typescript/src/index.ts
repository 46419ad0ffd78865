/** Runs commands in Cordon sandboxes. The rest of the API's messages are in "cordon-sdk/v1/<proto file>". */
export { Client, type ClientOptions, type Spec } from "./client.js";
export type { Argv, Command, ExecResult, Output, SpawnOptions, WaitOptions } from "./command.js";
export type { CallOptions, Connection, Method, Request, Response } from "./connection.js";
export { CordonError, type Reason } from "./errors.js";
export { duration } from "./fields.js";
export { Outcome } from "./gen/cordon/v1/command_pb.js";
export { type Event, EventReason, EventType } from "./gen/cordon/v1/event_pb.js";
export { FileType } from "./gen/cordon/v1/files_pb.js";
export { type Isolation, IsolationReason, IsolationStatus } from "./gen/cordon/v1/isolation_pb.js";
export { type Counters, type Denial, NetworkMode } from "./gen/cordon/v1/network_pb.js";
export { FilesystemMode, GitMode, type Sandbox as SandboxRecord, SandboxState } from "./gen/cordon/v1/sandbox_pb.js";
export type { Data } from "./input.js";
export type { EventOptions, FileEntry, Path, PolicyChange, Sandbox } from "./sandbox.js";
