package server

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"

	"google.golang.org/protobuf/types/known/timestamppb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/filesmsg"
)

// ReadFile implements the API.
func (s *Server) ReadFile(req *cordonv1.ReadFileRequest, stream cordonv1.SupervisorService_ReadFileServer) error {
	box, err := s.find(stream.Context(), req.GetSandbox())
	if err != nil {
		return err
	}
	return box.Files().Read(stream.Context(), string(req.GetPath()), func(info filesmsg.Info) error {
		return stream.Send(&cordonv1.ReadFileResponse{Response: &cordonv1.ReadFileResponse_Info{Info: fileInfoToProto(info)}})
	}, func(data []byte) error {
		return stream.Send(&cordonv1.ReadFileResponse{Response: &cordonv1.ReadFileResponse_Data{Data: data}})
	})
}

// WriteFile implements the API.
func (s *Server) WriteFile(stream cordonv1.SupervisorService_WriteFileServer) error {
	first, err := stream.Recv()
	if first.GetStart() == nil {
		return errNoStart(err)
	}
	entry, err := fileEntryFromProto(first.GetStart())
	if err != nil {
		return err
	}
	box, err := s.find(stream.Context(), first.GetStart().GetSandbox())
	if err != nil {
		return err
	}
	next := func() ([]byte, error) { return nextFileData(stream) }
	if entry.Type != filesmsg.Regular {
		if _, err := next(); err == nil {
			return invalid("data", "only a regular file has data")
		} else if !errors.Is(err, io.EOF) {
			return err
		}
	}
	info, err := box.Files().Write(stream.Context(), entry, next)
	if err != nil {
		return err
	}
	return stream.SendAndClose(&cordonv1.WriteFileResponse{Info: fileInfoToProto(info)})
}

// nextFileData returns the next part of a file. It returns io.EOF for the end message,
// and never for the stream's own end.
func nextFileData(stream cordonv1.SupervisorService_WriteFileServer) ([]byte, error) {
	req, err := stream.Recv()
	switch {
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
func (s *Server) ListFiles(req *cordonv1.ListFilesRequest, stream cordonv1.SupervisorService_ListFilesServer) error {
	box, err := s.find(stream.Context(), req.GetSandbox())
	if err != nil {
		return err
	}
	options := filesmsg.ListOptions{AllTypes: req.GetAllTypes(), Shallow: req.GetShallow()}
	return box.Files().List(stream.Context(), string(req.GetPath()), options, func(batch []filesmsg.Info) error {
		return stream.Send(&cordonv1.ListFilesResponse{Files: each(batch, fileInfoToProto)})
	})
}

// Stat implements the API.
func (s *Server) Stat(ctx context.Context, req *cordonv1.StatRequest) (*cordonv1.StatResponse, error) {
	box, err := s.find(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	info, err := box.Files().Stat(ctx, string(req.GetPath()), req.GetNoFollow())
	return &cordonv1.StatResponse{Info: fileInfoToProto(info)}, err
}

// Remove implements the API.
func (s *Server) Remove(ctx context.Context, req *cordonv1.RemoveRequest) (*cordonv1.RemoveResponse, error) {
	box, err := s.find(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	return &cordonv1.RemoveResponse{}, box.Files().Remove(ctx, string(req.GetPath()), req.GetRecursive())
}

func fileEntryFromProto(start *cordonv1.WriteFileStart) (filesmsg.Entry, error) {
	entry := filesmsg.Entry{Path: start.GetPath(), Type: max(filesmsg.Type(start.GetType()), filesmsg.Regular), Target: start.GetLinkTarget(), Sparse: start.GetSparse()}
	if start.Mode != nil {
		entry.Mode = new(fs.FileMode(start.GetMode()))
	}
	switch isLink := entry.Type == filesmsg.Symlink; {
	case entry.Type == filesmsg.Special:
		return entry, invalid("start.type", "FIFOs, sockets and devices cannot be written")
	case start.GetMode() > uint32(fs.ModePerm):
		return entry, invalid("start.mode", "%#o is more than the permission bits, 0777; setuid, setgid and sticky cannot be set", start.GetMode())
	case isLink && start.Mode != nil:
		return entry, invalid("start.mode", "a symbolic link has no mode")
	case isLink != (len(entry.Target) > 0):
		return entry, invalid("start.link_target", "a symbolic link needs one, and nothing else has one")
	case len(entry.Target) > filesmsg.MaxPath || bytes.IndexByte(entry.Target, 0) >= 0:
		return entry, invalid("start.link_target", "it is over %d bytes long or has a NUL byte", filesmsg.MaxPath)
	}
	return entry, nil
}

func fileInfoToProto(info filesmsg.Info) *cordonv1.FileInfo {
	// A workload can set any time, and one out of range would not decode.
	const year1, year9999 = -62135596800, 253402300799
	return &cordonv1.FileInfo{
		Path: info.Path, Type: cordonv1.FileType(info.Type), SizeBytes: info.Size, Mode: uint32(info.Mode), LinkTarget: info.Target, Sparse: info.Sparse,
		ModifyTime: &timestamppb.Timestamp{Seconds: min(max(info.Seconds, year1), year9999), Nanos: int32(info.Nanos)},
	}
}
