package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"

	"github.com/cordon/cordon/client/internal/frame"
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

// As returns a handle whose file calls act as user, which is named as in [Cmd.User]. Their
// relative paths start at that user's home.
func (s *Sandbox) As(user string) *Sandbox {
	return &Sandbox{client: s.client, ref: s.ref, notices: s.notices, user: user}
}

// ReadFile opens a regular file for as long as ctx lasts. The caller must close it.
//
// Like the other file calls, it acts as the workload's user in the sandbox's
// view, and a relative path starts at the workspace.
func (s *Sandbox) ReadFile(ctx context.Context, path string) (*FileReader, error) {
	return s.ReadFileRange(ctx, path, 0, 0)
}

// ReadFileRange is ReadFile for at most length bytes from offset on. A length of 0 means all the rest.
func (s *Sandbox) ReadFileRange(ctx context.Context, path string, offset, length uint64) (*FileReader, error) {
	ctx, cancel := context.WithCancel(ctx)
	var first *cordonv1.ReadFileResponse
	stream, err := s.client.rpc.ReadFile(ctx, &cordonv1.ReadFileRequest{Sandbox: s.ref, Path: []byte(path), User: s.user, Offset: offset, Length: length}, frame.CallOption())
	if err == nil {
		first, err = stream.Recv()
	}
	if err != nil {
		defer cancel()
		return nil, s.client.translate(ctx, err)
	}
	var latest frame.File
	size := first.GetInfo().GetSizeBytes()
	left := min(size-min(offset, size), cmp.Or(length, size))
	return &FileReader{info: first.GetInfo(), cancel: cancel, next: func() ([]byte, error) {
		if err := stream.RecvMsg(&latest); errors.Is(err, io.EOF) && left > 0 {
			return nil, fmt.Errorf("the last %d bytes of %q did not arrive: %w", left, path, io.ErrUnexpectedEOF)
		} else if err != nil {
			return nil, s.client.translate(ctx, err)
		}
		left -= uint64(len(latest.GetData()))
		return latest.GetData(), nil
	}}, nil
}

// Info describes the file as it was opened. Its size is that of the whole file.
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

// Owner gives what is made, missing parents included, to USER or USER:GROUP. See [Sandbox.Chown].
func Owner(owner string) WriteOption {
	return func(start *cordonv1.WriteFileStart) { start.Owner = owner }
}

// Attributes gives a file extended attributes, named without their prefix "user.".
func Attributes(attributes map[string][]byte) WriteOption {
	return func(start *cordonv1.WriteFileStart) { start.Attributes = attributes }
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
func (s *Sandbox) Symlink(ctx context.Context, target, path string, options ...WriteOption) error {
	start := &cordonv1.WriteFileStart{Path: []byte(path), Type: cordonv1.FileType_FILE_TYPE_SYMLINK, LinkTarget: []byte(target)}
	_, err := s.write(ctx, start, nil, options)
	return err
}

func (s *Sandbox) write(ctx context.Context, start *cordonv1.WriteFileStart, content io.Reader, options []WriteOption) (*cordonv1.FileInfo, error) {
	for _, option := range options {
		option(start)
	}
	start.Sandbox, start.User = s.ref, s.user
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := s.client.rpc.WriteFile(ctx, frame.CallOption())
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
		if n == len(buffer) && n < fileChunkSize {
			buffer = make([]byte, fileChunkSize)
		}
	}
	if readErr == io.EOF { // An error that wraps it is a failure, not the end.
		readErr = nil
	}
	return readErr, sendErr
}

// One call of [Sandbox.ReadBatch] or [Sandbox.WriteBatch] takes at most so many files, with so much content in all.
const (
	MaxBatchFiles = 256
	MaxBatchBytes = 256 << 10
)

// ReadBatch reads many small files in one call, and returns their contents by their indexes in paths.
// For one that is missing there, [Sandbox.ReadFile] reads it or says why it cannot.
func (s *Sandbox) ReadBatch(ctx context.Context, paths []string) (map[uint32][]byte, error) {
	req := &cordonv1.ReadBatchRequest{Sandbox: s.ref, User: s.user}
	for _, path := range paths {
		req.Paths = append(req.Paths, []byte(path))
	}
	resp, err := s.client.rpc.ReadBatch(ctx, req)
	return resp.GetContents(), s.client.translate(ctx, err)
}

// WriteBatch writes many small files, links and directories in one call. It returns the indexes
// of those that it skipped. Their own calls, such as [Sandbox.WriteFile], write them or say why they cannot.
func (s *Sandbox) WriteBatch(ctx context.Context, entries []*cordonv1.BatchEntry) (skipped []uint32, err error) {
	resp, err := s.client.rpc.WriteBatch(ctx, &cordonv1.WriteBatchRequest{Sandbox: s.ref, User: s.user, Entries: entries}, frame.CallOption())
	return resp.GetSkipped(), s.client.translate(ctx, err)
}

// ListFilesOptions says which files are wanted.
type ListFilesOptions struct {
	// AllTypes adds directories, links and special files to the regular ones.
	AllTypes bool
	// Shallow lists only what the directory itself holds.
	Shallow bool
	// Depth, if not zero, is how many levels to list.
	Depth uint32
}

// ListFiles yields the regular files at any depth beneath path, in no order and
// without following links there. A missing path has none. An error is the last
// thing it yields; for a directory that cannot be read, it comes after the rest.
func (s *Sandbox) ListFiles(ctx context.Context, path string, options ListFilesOptions) iter.Seq2[*cordonv1.FileInfo, error] {
	return func(yield func(*cordonv1.FileInfo, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stream, err := s.client.rpc.ListFiles(ctx, &cordonv1.ListFilesRequest{
			Sandbox: s.ref, Path: []byte(path), User: s.user, AllTypes: options.AllTypes, Shallow: options.Shallow, Depth: options.Depth,
		})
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
	resp, err := s.client.rpc.Stat(ctx, &cordonv1.StatRequest{Sandbox: s.ref, Path: []byte(path), User: s.user})
	return resp.GetInfo(), s.client.translate(ctx, err)
}

// Lstat is Stat, except that it describes a symbolic link at path.
func (s *Sandbox) Lstat(ctx context.Context, path string) (*cordonv1.FileInfo, error) {
	resp, err := s.client.rpc.Stat(ctx, &cordonv1.StatRequest{Sandbox: s.ref, Path: []byte(path), User: s.user, NoFollow: true})
	return resp.GetInfo(), s.client.translate(ctx, err)
}

// Remove removes a file, a link or an empty directory.
func (s *Sandbox) Remove(ctx context.Context, path string) error {
	_, err := s.client.rpc.Remove(ctx, &cordonv1.RemoveRequest{Sandbox: s.ref, Path: []byte(path), User: s.user})
	return s.client.translate(ctx, err)
}

// RemoveAll removes path with all that it holds. As with [os.RemoveAll], it is no
// error if there is nothing there.
func (s *Sandbox) RemoveAll(ctx context.Context, path string) error {
	_, err := s.client.rpc.Remove(ctx, &cordonv1.RemoveRequest{Sandbox: s.ref, Path: []byte(path), User: s.user, Recursive: true})
	if err = s.client.translate(ctx, err); errors.Is(err, ErrPathNotFound) {
		return nil
	}
	return err
}

// Rename renames a file or a directory within one mount, and describes it under its new name.
func (s *Sandbox) Rename(ctx context.Context, path, newPath string) (*cordonv1.FileInfo, error) {
	resp, err := s.client.rpc.Rename(ctx, &cordonv1.RenameRequest{Sandbox: s.ref, Path: []byte(path), NewPath: []byte(newPath), User: s.user})
	return resp.GetInfo(), s.client.translate(ctx, err)
}

// Chmod sets the permission bits of what path leads to.
func (s *Sandbox) Chmod(ctx context.Context, path string, perm fs.FileMode) (*cordonv1.FileInfo, error) {
	resp, err := s.client.rpc.ChangeFile(ctx, &cordonv1.ChangeFileRequest{Sandbox: s.ref, Path: []byte(path), User: s.user, Mode: new(uint32(perm))})
	return resp.GetInfo(), s.client.translate(ctx, err)
}

// Chown gives what path leads to to USER, USER:GROUP or :GROUP. USER alone implies its primary
// group. To give a file away, use As("root").
func (s *Sandbox) Chown(ctx context.Context, path, owner string) (*cordonv1.FileInfo, error) {
	resp, err := s.client.rpc.ChangeFile(ctx, &cordonv1.ChangeFileRequest{Sandbox: s.ref, Path: []byte(path), User: s.user, Owner: owner})
	return resp.GetInfo(), s.client.translate(ctx, err)
}

// WatchFiles starts to watch a directory, for as long as ctx lasts, and returns once the watch is
// in place. next waits for further events; its first error is the end of the watch.
func (s *Sandbox) WatchFiles(ctx context.Context, path string, recursive bool) (next func() ([]*cordonv1.FileEvent, error), err error) {
	stream, err := s.client.rpc.WatchFiles(ctx, &cordonv1.WatchFilesRequest{Sandbox: s.ref, Path: []byte(path), User: s.user, Recursive: recursive})
	if err != nil {
		return nil, s.client.translate(ctx, err)
	}
	next = func() ([]*cordonv1.FileEvent, error) {
		resp, err := stream.Recv()
		return resp.GetEvents(), s.client.translate(ctx, err)
	}
	_, err = next()
	return next, err
}
