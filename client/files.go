package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// FileReader is the content of a file in a sandbox. Read returns io.EOF only
// after the whole of it. Close may be called during a Read.
type FileReader struct {
	info   *cordonv1.FileInfo
	next   func() ([]byte, error)
	cancel context.CancelFunc
	data   []byte
	err    error
}

// ReadFile opens a regular file for as long as ctx lasts. The caller must close it.
//
// Like the other file calls, it acts as the workload's user in the sandbox's
// view, and a relative path starts at the workspace.
func (s *Sandbox) ReadFile(ctx context.Context, path string) (*FileReader, error) {
	ctx, cancel := context.WithCancel(ctx)
	var first *cordonv1.ReadFileResponse
	stream, err := s.client.rpc.ReadFile(ctx, &cordonv1.ReadFileRequest{Sandbox: s.ref, Path: []byte(path)})
	if err == nil {
		first, err = stream.Recv()
	}
	if err != nil {
		defer cancel()
		return nil, s.client.translate(ctx, err)
	}
	return &FileReader{info: first.GetInfo(), cancel: cancel, next: func() ([]byte, error) {
		resp, err := stream.Recv()
		return resp.GetData(), s.client.translate(ctx, err)
	}}, nil
}

// Info describes the file as it was opened. Its size is the length of the content.
func (r *FileReader) Info() *cordonv1.FileInfo { return r.info }

func (r *FileReader) fill() error {
	for len(r.data) == 0 && r.err == nil {
		r.data, r.err = r.next()
	}
	return r.err
}

// Read implements [io.Reader].
func (r *FileReader) Read(p []byte) (int, error) {
	err := r.fill()
	n := copy(p, r.data)
	r.data = r.data[n:]
	return n, err
}

// WriteTo implements [io.WriterTo], which spares [io.Copy] its buffer.
func (r *FileReader) WriteTo(w io.Writer) (total int64, err error) {
	for err == nil && r.fill() == nil {
		var n int
		n, err = w.Write(r.data)
		r.data, total = r.data[n:], total+int64(n)
	}
	if err == nil && !errors.Is(r.err, io.EOF) {
		err = r.err
	}
	return total, err
}

// Close ends the call. It never fails.
func (r *FileReader) Close() error {
	r.cancel()
	return nil
}

// A WriteOption changes how [Sandbox.WriteFile] and [Sandbox.Mkdir] work.
type WriteOption func(*cordonv1.WriteFileStart)

// FileMode sets the permission bits, with no umask. Other bits are refused.
func FileMode(perm fs.FileMode) WriteOption {
	return func(start *cordonv1.WriteFileStart) { start.Mode = new(uint32(perm)) }
}

// Sparse has [Sandbox.WriteFile] store each block of zeros as a hole.
func Sparse() WriteOption {
	return func(start *cordonv1.WriteFileStart) { start.Sparse = true }
}

// WriteFile makes a file of all that content yields, and its missing parents. It
// replaces an old file in one step, and keeps that one's mode; a new one has 0644.
// If content fails or ctx ends before the last byte is sent, the old file stays.
func (s *Sandbox) WriteFile(ctx context.Context, path string, content io.Reader, options ...WriteOption) (*cordonv1.FileInfo, error) {
	return s.write(ctx, &cordonv1.WriteFileStart{Path: []byte(path)}, content, options)
}

// Mkdir makes a directory and its missing parents, by default with the mode 0755.
// If it exists, only a [FileMode] changes it.
func (s *Sandbox) Mkdir(ctx context.Context, path string, options ...WriteOption) error {
	_, err := s.write(ctx, &cordonv1.WriteFileStart{Path: []byte(path), Type: cordonv1.FileType_FILE_TYPE_DIRECTORY}, nil, options)
	return err
}

// Symlink makes path a symbolic link to target, in place of any file or link there.
func (s *Sandbox) Symlink(ctx context.Context, target, path string) error {
	start := &cordonv1.WriteFileStart{Path: []byte(path), Type: cordonv1.FileType_FILE_TYPE_SYMLINK, LinkTarget: []byte(target)}
	_, err := s.write(ctx, start, nil, nil)
	return err
}

func (s *Sandbox) write(ctx context.Context, start *cordonv1.WriteFileStart, content io.Reader, options []WriteOption) (*cordonv1.FileInfo, error) {
	for _, option := range options {
		option(start)
	}
	start.Sandbox = s.ref
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := s.client.rpc.WriteFile(ctx)
	if err != nil {
		return nil, s.client.translate(ctx, err)
	}
	err = stream.Send(&cordonv1.WriteFileRequest{Request: &cordonv1.WriteFileRequest_Start{Start: start}})
	if content != nil && err == nil {
		var readErr error
		if readErr, err = sendContent(stream, content); readErr != nil {
			// Closing with no end is refused, and the answer comes once the
			// supervisor has cleaned up.
			_, _ = stream.CloseAndRecv()
			return nil, fmt.Errorf("read the content for %q: %w", start.GetPath(), readErr)
		}
	}
	if err == nil {
		err = stream.Send(&cordonv1.WriteFileRequest{Request: &cordonv1.WriteFileRequest_End{End: &cordonv1.WriteFileEnd{}}})
	}
	// io.EOF from a Send means that the supervisor has answered.
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, s.client.translate(ctx, err)
	}
	resp, err := stream.CloseAndRecv()
	return resp.GetInfo(), s.client.translate(ctx, err)
}

func sendContent(stream cordonv1.SupervisorService_WriteFileClient, content io.Reader) (readErr, sendErr error) {
	// Most files are small, so the buffer grows only for one that fills it.
	buffer := make([]byte, 8<<10)
	for readErr == nil && sendErr == nil {
		var n int
		if n, readErr = content.Read(buffer); n > 0 {
			sendErr = stream.Send(&cordonv1.WriteFileRequest{Request: &cordonv1.WriteFileRequest_Data{Data: buffer[:n]}})
		}
		if n == len(buffer) && n < chunkSize {
			buffer = make([]byte, chunkSize)
		}
	}
	if readErr == io.EOF { // An error that wraps it is a failure, not the end.
		readErr = nil
	}
	return readErr, sendErr
}

// ListFilesOptions says which files are wanted.
type ListFilesOptions struct {
	// AllTypes adds directories, links and special files to the regular ones.
	AllTypes bool
	// Shallow lists only what the directory itself holds.
	Shallow bool
}

// ListFiles yields the regular files at any depth beneath path, in no order and
// without following links there. A missing path has none. An error is the last
// thing it yields; for a directory that cannot be read, it comes after the rest.
func (s *Sandbox) ListFiles(ctx context.Context, path string, options ListFilesOptions) iter.Seq2[*cordonv1.FileInfo, error] {
	return func(yield func(*cordonv1.FileInfo, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stream, err := s.client.rpc.ListFiles(ctx, &cordonv1.ListFilesRequest{Sandbox: s.ref, Path: []byte(path), AllTypes: options.AllTypes, Shallow: options.Shallow})
		for err == nil {
			var batch *cordonv1.ListFilesResponse
			batch, err = stream.Recv()
			for _, info := range batch.GetFiles() {
				if !yield(info, nil) {
					return
				}
			}
		}
		if !errors.Is(err, io.EOF) {
			yield(nil, s.client.translate(ctx, err))
		}
	}
}

// Stat describes what path leads to.
func (s *Sandbox) Stat(ctx context.Context, path string) (*cordonv1.FileInfo, error) {
	resp, err := s.client.rpc.Stat(ctx, &cordonv1.StatRequest{Sandbox: s.ref, Path: []byte(path)})
	return resp.GetInfo(), s.client.translate(ctx, err)
}

// Lstat is Stat, except that it describes a symbolic link at path.
func (s *Sandbox) Lstat(ctx context.Context, path string) (*cordonv1.FileInfo, error) {
	resp, err := s.client.rpc.Stat(ctx, &cordonv1.StatRequest{Sandbox: s.ref, Path: []byte(path), NoFollow: true})
	return resp.GetInfo(), s.client.translate(ctx, err)
}

// Remove removes a file, a link or an empty directory.
func (s *Sandbox) Remove(ctx context.Context, path string) error {
	_, err := s.client.rpc.Remove(ctx, &cordonv1.RemoveRequest{Sandbox: s.ref, Path: []byte(path)})
	return s.client.translate(ctx, err)
}

// RemoveAll removes path with all that it holds. As with [os.RemoveAll], it is no
// error if there is nothing there.
func (s *Sandbox) RemoveAll(ctx context.Context, path string) error {
	_, err := s.client.rpc.Remove(ctx, &cordonv1.RemoveRequest{Sandbox: s.ref, Path: []byte(path), Recursive: true})
	if err = s.client.translate(ctx, err); errors.Is(err, ErrPathNotFound) {
		return nil
	}
	return err
}
