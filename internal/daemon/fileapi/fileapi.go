// Package fileapi is the part of the gRPC edge that serves file calls. It runs in the supervisor,
// as root, and only converts and checks messages.
package fileapi

import (
	"context"
	"errors"
	"io"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/filesmsg"
	"github.com/cordon/cordon/internal/sandbox/files"
)

// Files implements the file calls of the API.
type Files struct {
	// The embedding server's other methods take precedence over these.
	cordonv1.UnimplementedSupervisorServiceServer
	// Find returns the calls on a sandbox that the caller may use.
	Find func(ctx context.Context, sandbox string) (files.Calls, error)
}

// sandboxAndUser is what every file call names.
type sandboxAndUser interface {
	GetSandbox() string
	GetUser() string
}

// target is what a call on one path names.
type target interface {
	sandboxAndUser
	GetPath() []byte
}

func (f Files) do(ctx context.Context, at target, req filesmsg.Request, stream backend.FileStream) error {
	req.Path, req.User = at.GetPath(), at.GetUser()
	if max(len(req.User), len(req.Owner)) > filesmsg.MaxName {
		return invalid("user", "a user or an owner has at most %d bytes", filesmsg.MaxName)
	}
	calls, err := f.Find(ctx, at.GetSandbox())
	if err != nil {
		return err
	}
	return calls.Do(ctx, req, stream)
}

// describe is do for a call that ends by describing one file.
func (f Files) describe(ctx context.Context, at target, req filesmsg.Request, content func() ([]byte, error)) (info *cordonv1.FileInfo, err error) {
	err = f.do(ctx, at, req, backend.FileStream{Content: content, Reply: func(r filesmsg.Reply) error {
		if len(r.Infos) > 0 {
			info = infoToProto(&r.Infos[0])
		}
		return nil
	}})
	return info, err
}

// ReadFile implements the API.
func (f Files) ReadFile(req *cordonv1.ReadFileRequest, stream cordonv1.SupervisorService_ReadFileServer) error {
	return f.do(stream.Context(), req, filesmsg.Request{Op: filesmsg.Read, Offset: req.GetOffset(), Length: req.GetLength()}, backend.FileStream{
		Reply: func(r filesmsg.Reply) error {
			if len(r.Infos) == 0 {
				return nil
			}
			return stream.Send(&cordonv1.ReadFileResponse{Response: &cordonv1.ReadFileResponse_Info{Info: infoToProto(&r.Infos[0])}})
		},
		Data: func(data []byte) error {
			return stream.Send(&cordonv1.ReadFileResponse{Response: &cordonv1.ReadFileResponse_Data{Data: data}})
		},
	})
}

// WriteFile implements the API.
func (f Files) WriteFile(stream cordonv1.SupervisorService_WriteFileServer) error {
	first, err := stream.Recv()
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	} else if first.GetStart() == nil {
		return invalid("start", "the first message must be a start")
	}
	entry, err := entryFromProto("start", first.GetStart())
	if err != nil {
		return err
	}
	var latest cordonv1.WriteFileRequest
	next := func() ([]byte, error) { return nextFileData(stream, &latest) }
	if entry.Type != filesmsg.Regular {
		if _, err := next(); err == nil {
			return invalid("data", "only a regular file has data")
		} else if !errors.Is(err, io.EOF) {
			return err
		}
	}
	info, err := f.describe(stream.Context(), first.GetStart(), filesmsg.Request{Op: filesmsg.Write, Entry: entry}, next)
	if err != nil {
		return err
	}
	return stream.SendAndClose(&cordonv1.WriteFileResponse{Info: info})
}

// nextFileData returns the next part of a file, which overwrites the last in req. It returns io.EOF for the
// end message, and never for the stream's own end.
func nextFileData(stream cordonv1.SupervisorService_WriteFileServer, req *cordonv1.WriteFileRequest) ([]byte, error) {
	switch err := stream.RecvMsg(req); {
	case errors.Is(err, io.EOF):
		return nil, invalid("end", "the stream closed without its end message, so the file was not written")
	case err != nil:
		return nil, err
	case req.GetStart() != nil:
		return nil, invalid("start", "only the first message may be a start")
	case req.GetEnd() != nil:
		return nil, io.EOF
	}
	return req.GetData(), nil
}

// ListFiles implements the API.
func (f Files) ListFiles(req *cordonv1.ListFilesRequest, stream cordonv1.SupervisorService_ListFilesServer) error {
	options := filesmsg.ListOptions{AllTypes: req.GetAllTypes(), Depth: req.GetDepth()}
	if req.GetShallow() {
		options.Depth = 1
	}
	return f.do(stream.Context(), req, filesmsg.Request{Op: filesmsg.List, ListOptions: options}, backend.FileStream{Reply: func(r filesmsg.Reply) error {
		if len(r.Infos) == 0 {
			return nil
		}
		resp := &cordonv1.ListFilesResponse{}
		for i := range r.Infos {
			resp.Files = append(resp.Files, infoToProto(&r.Infos[i]))
		}
		return stream.Send(resp)
	}})
}

// Stat implements the API.
func (f Files) Stat(ctx context.Context, req *cordonv1.StatRequest) (*cordonv1.StatResponse, error) {
	info, err := f.describe(ctx, req, filesmsg.Request{Op: filesmsg.Stat, NoFollow: req.GetNoFollow()}, nil)
	return &cordonv1.StatResponse{Info: info}, err
}

// Remove implements the API.
func (f Files) Remove(ctx context.Context, req *cordonv1.RemoveRequest) (*cordonv1.RemoveResponse, error) {
	return &cordonv1.RemoveResponse{}, f.do(ctx, req, filesmsg.Request{Op: filesmsg.Remove, Recursive: req.GetRecursive()}, backend.FileStream{})
}

// Rename implements the API.
func (f Files) Rename(ctx context.Context, req *cordonv1.RenameRequest) (*cordonv1.RenameResponse, error) {
	info, err := f.describe(ctx, req, filesmsg.Request{Op: filesmsg.Rename, NewPath: req.GetNewPath()}, nil)
	return &cordonv1.RenameResponse{Info: info}, err
}

// ChangeFile implements the API.
func (f Files) ChangeFile(ctx context.Context, req *cordonv1.ChangeFileRequest) (*cordonv1.ChangeFileResponse, error) {
	mode, err := modeFromProto("mode", req.Mode)
	if err != nil {
		return nil, err
	}
	info, err := f.describe(ctx, req, filesmsg.Request{Op: filesmsg.Change, Entry: filesmsg.Entry{Mode: mode, Owner: req.GetOwner()}}, nil)
	return &cordonv1.ChangeFileResponse{Info: info}, err
}

// WatchFiles implements the API.
func (f Files) WatchFiles(req *cordonv1.WatchFilesRequest, stream cordonv1.SupervisorService_WatchFilesServer) error {
	return f.do(stream.Context(), req, filesmsg.Request{Op: filesmsg.Watch, Recursive: req.GetRecursive()}, backend.FileStream{Reply: func(r filesmsg.Reply) error {
		resp := &cordonv1.WatchFilesResponse{}
		for _, e := range r.Events {
			resp.Events = append(resp.Events, &cordonv1.FileEvent{Type: cordonv1.FileEventType(e.Type), Name: e.Name, Info: infoToProto(e.Info)})
		}
		return stream.Send(resp)
	}})
}

func invalid(field, format string, args ...any) error {
	return errdefs.New(errdefs.InvalidArgument, field, format, args...)
}
