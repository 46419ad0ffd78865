package stdio

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func roomy(int) bool { return false }

func open(t testing.TB, head int) *Streams { return openMetered(t, head, roomy) }

func openMetered(t testing.TB, head int, meter Meter) *Streams {
	spool, err := NewSpool(meter)
	check(t, err)
	s, err := Open(spool, Options{Owner: Owner{os.Getuid(), os.Getgid()}, Head: head})
	check(t, err)
	t.Cleanup(func() { s.Close(); s.Drop(); spool.Close(nil) })
	return s
}

// emit plays a command that writes data to stdout and ends. It returns when all is stored.
func emit(t testing.TB, s *Streams, data []byte) {
	go func() {
		_, _ = s.Child[1].Write(data)
		s.CloseChild()
	}()
	if held := s.Copy(func(err error) { t.Error(err) }); len(held) > 0 {
		t.Errorf("%d outputs are still held", len(held))
	}
}

// emitInBackground is emit beside a reader. The end of stdout does not show that
// stderr is stored too, so wait must come before the streams are closed.
func emitInBackground(t testing.TB, s *Streams, data []byte) (wait func()) {
	var command sync.WaitGroup
	command.Go(func() { emit(t, s, data) })
	return command.Wait
}

func drain(t testing.TB, reader *Reader) (data []byte, dropped uint64) {
	defer reader.Close()
	check(t, reader.Each(t.Context(), func(c Chunk) error {
		data, dropped = append(data, c.Data...), dropped+c.Dropped
		return nil
	}))
	return data, dropped
}

func readAll(t testing.TB, s *Streams, offset, reach uint64) (data []byte, dropped uint64) {
	reader, err := s.Output[0].Open(offset, reach)
	check(t, err)
	return drain(t, reader)
}

func memoryOf(t testing.TB, spool *Spool) int64 {
	var stat unix.Stat_t
	check(t, unix.Fstat(spool.fd, &stat))
	return stat.Blocks * 512
}

func TestALateReaderGetsTheEndAndACountOfTheRest(t *testing.T) {
	for _, size := range []int{0, 1, 5000, ringBytes - 1, ringBytes, ringBytes + 1, 2*ringBytes + 77} {
		s, written := open(t, 0), noise(size)
		emit(t, s, written)
		for _, offset := range []int{0, size / 2, size} {
			for _, reach := range []int{1000, 1 << 20, Everything} {
				from := max(offset, size-reach, size-Lookback-runAhead)
				data, dropped := readAll(t, s, uint64(offset), uint64(reach))
				if !bytes.Equal(data, written[from:]) || dropped != uint64(from-offset) {
					t.Fatalf("of %d bytes from %d, reaching %d: got %d after %d dropped, want those from %d", size, offset, reach, len(data), dropped, from)
				}
			}
		}
	}
}

func TestAReaderHoldsTheCommandBackLosesNothingAndCanGoBack(t *testing.T) {
	s, written := open(t, 0), noise(4*ringBytes)
	reader, err := s.Output[0].Open(0, Everything)
	check(t, err)
	defer reader.Close()
	wait := emitInBackground(t, s, written)
	var got []byte
	check(t, reader.Each(t.Context(), func(c Chunk) error {
		if total, kept := s.Output[0].Len(); total > c.Offset+runAhead || total-uint64(kept) > c.Offset-min(c.Offset, Lookback) {
			t.Fatalf("with a reader at %d, the last %d of %d bytes are kept", c.Offset, kept, total)
		}
		got = append(got, c.Data...)
		return nil
	}))
	wait()
	if !bytes.Equal(got, written) {
		t.Errorf("read %d of %d bytes, or others", len(got), len(written))
	}
}

func TestAReaderThatLeavesFreesTheCommand(t *testing.T) {
	s := open(t, 0)
	reader, err := s.Output[0].Open(0, Everything)
	check(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		defer reader.Close()
		if err := reader.Each(ctx, func(Chunk) error { cancel(); return nil }); !errors.Is(err, context.Canceled) {
			t.Errorf("a cancelled reader returned %v", err)
		}
	}()
	emit(t, s, noise(2*ringBytes))
	if total, _ := s.Output[0].Len(); total != 2*ringBytes {
		t.Errorf("stored %d bytes", total)
	}
}

func TestAHeadKeepsTheStartAndLetsTheRestGo(t *testing.T) {
	s, written := open(t, 1000), noise(1<<20)
	emit(t, s, written)
	if data, dropped := readAll(t, s, 0, Everything); !bytes.Equal(data, written[:1000]) || dropped != 0 {
		t.Errorf("got %d bytes after %d dropped", len(data), dropped)
	}
}

func TestDroppedOutputIsFreedButNotTakenFromAReader(t *testing.T) {
	s, written := open(t, 0), noise(1<<20)
	idle := memoryOf(t, s.spool)
	emit(t, s, written)
	early, err := s.Output[0].Open(0, Everything)
	check(t, err)
	s.Close()
	s.Drop()
	if data, _ := drain(t, early); !bytes.Equal(data, written) {
		t.Errorf("with a reader still attached, got %d bytes", len(data))
	}
	if data, dropped := readAll(t, s, 0, Everything); len(data) != 0 || dropped != 1<<20 || memoryOf(t, s.spool) != idle {
		t.Errorf("afterwards got %d bytes and %d dropped, and the spool takes %d", len(data), dropped, memoryOf(t, s.spool))
	}
	if _, err := s.Output[0].Open(1<<20+1, Everything); err == nil {
		t.Error("an offset past the end was accepted")
	}
}

func TestACrowdedStreamKeepsLittleAndStillLosesAReaderNothing(t *testing.T) {
	// It comes to be crowded at once, in its first lap, and in a later one.
	for _, from := range []int64{0, 1 << 20, ringBytes + 5000} {
		var held, read atomic.Int64
		s := openMetered(t, 0, func(change int) bool { held.Add(int64(change)); return read.Load() >= from })
		idle, written := memoryOf(t, s.spool), noise(2*ringBytes+77)
		reader, err := s.Output[0].Open(0, Everything)
		check(t, err)
		wait := emitInBackground(t, s, written)
		check(t, reader.Each(t.Context(), func(c Chunk) error {
			if !bytes.HasPrefix(written[read.Load():], c.Data) {
				t.Fatalf("other bytes came at %d", c.Offset)
			}
			read.Add(int64(len(c.Data)))
			return nil
		}))
		reader.Close()
		wait()
		if taken := memoryOf(t, s.spool) - idle; read.Load() != int64(len(written)) || held.Load() > 2*scantBytes || taken > held.Load()+scantBytes {
			t.Errorf("after %d of %d bytes, %d are counted and %d taken", read.Load(), len(written), held.Load(), taken)
		}

		// Neither this supervisor nor the next takes what was given back for output.
		fd, err := unix.FcntlInt(uintptr(s.spool.fd), unix.F_DUPFD_CLOEXEC, 0)
		check(t, err)
		spool, err := AdoptSpool(os.NewFile(uintptr(fd), "spool"), []int{s.slot}, roomy)
		check(t, err)
		adopted, err := AdoptStreams(spool, s.Kept(false), nil)
		check(t, err)
		for _, s := range []*Streams{s, adopted} {
			if data, dropped := readAll(t, s, 0, Everything); len(data) < scantBytes || !bytes.Equal(data, written[dropped:]) {
				t.Errorf("a late reader got %d bytes after %d dropped, or others", len(data), dropped)
			}
		}
		adopted.Drop()
		spool.Close(nil)
		if s.Drop(); held.Load() != 0 {
			t.Errorf("%d bytes are counted once it is dropped", held.Load())
		}
	}
}

func TestInputThatWaitsInThePipeIsNotChangedByLaterInput(t *testing.T) {
	s := open(t, 0)
	for _, piece := range []string{"one ", "two ", "three"} {
		check(t, s.Write(t.Context(), []byte(piece)))
	}
	s.CloseStdin(t.Context())
	check(t, s.Write(t.Context(), []byte("dropped")))
	if got, err := io.ReadAll(s.Child[0]); string(got) != "one two three" || s.StdinOffset() != 20 {
		t.Errorf("read %q at offset %d: %v", got, s.StdinOffset(), err)
	}
}

// The sample is spelt out here, so that a change of layout fails here.
func TestASpoolOfTheFirstFormatStillOpens(t *testing.T) {
	fd, err := unix.MemfdCreate("sample", unix.MFD_CLOEXEC)
	check(t, err)
	file := os.NewFile(uintptr(fd), "sample")
	const slot, base = 1, 8 << 30
	var table []byte
	for _, word := range []uint64{1, base + 3<<20, base + 5 /* stderr */, 0, base + 1<<30, 0 /* stdin */, 0, base + 2<<30 + 9, 0} {
		table = binary.NativeEndian.AppendUint64(table, word)
	}
	for offset, data := range map[int64][]byte{128 * slot: table, base + 3<<20 - 4: []byte("one "), base: []byte("lap on")} {
		_, err := file.WriteAt(data, offset)
		check(t, err)
	}
	spool, err := AdoptSpool(file, []int{slot}, roomy)
	check(t, err)
	defer spool.Close(nil)
	s, err := AdoptStreams(spool, Kept{Slot: new(slot)}, nil)
	check(t, err)
	defer s.Drop()
	if data, _ := readAll(t, s, 3<<20-4, Everything); string(data) != "one lap o" || s.StdinOffset() != 9 {
		t.Errorf("stdout ends in %q, and stdin is at %d", data, s.StdinOffset())
	}
}
